"""Running the integrations' examples, and finding the docs' code in them."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Ray lowers its workers' priority, so that on a busy machine they would not start in time.
_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "RAY_worker_niceness": "0", "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300"}


def python(*arguments):
    """Returns what it printed."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | _ENVIRONMENT
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def assert_docs_quote(title, example, page="docs/integrations.md"):
    def unindented(text):
        return re.sub(r"(?m)^ +", "", text)

    blocks = re.findall(rf'(?s)```python title="{title}"\n(.*?)```', (ROOT / page).read_text())
    assert blocks
    for block in blocks:
        assert unindented(block) in unindented((ROOT / example).read_text())

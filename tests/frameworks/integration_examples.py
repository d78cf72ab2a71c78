"""Runs the integrations' examples."""

import os
import subprocess
import sys

from tests.support.folders import ROOT

# Ray lowers its workers' priority, so that on a busy machine they would not start in time.
_ENVIRONMENT = {"PYTHONPATH": str(ROOT), "RAY_worker_niceness": "0", "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300"}


def python(*arguments):
    """Returns what it printed."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | _ENVIRONMENT
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout

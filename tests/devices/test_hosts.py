"""A job on several hosts, made of network namespaces, loses one in mid-save and is resumed by torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.compare import assert_same_tensors
from tests.support.folders import ROOT
from tests.support.models import Net, train

HERE = Path(__file__).parent
AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
ISOLATED = ["unshare", *AS_ROOT, "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_a_host_is_cut_off_and_the_job_resumes(tmp_path):
    refusal = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True).stderr
    if "not permitted" in refusal or "denied" in refusal:
        pytest.skip(f"this user may not make namespaces: {refusal}")
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=host0:29400", "--rdzv-conf=last_call_timeout=10"]
    job = ["-m", "tests.devices.elastic_job", tmp_path]
    done = subprocess.run(
        [*ISOLATED, "sh", HERE / "hosts.sh", tmp_path, *torchrun, *job],
        cwd=ROOT,
        env=environment,
        timeout=400,
    )
    assert done.returncode == 0, "\n".join(log.read_text() for log in sorted(tmp_path.glob("log*")))

    unbroken = Net(seed=3)
    train(unbroken, torch.optim.AdamW(unbroken.parameters()), range(3))
    failures = [json.loads(path.read_text()) for path in tmp_path.glob("failed-host[01].json")]
    assert failures  # torchrun may end the second host's rank as soon as the first has failed
    for failure in failures:
        assert (failure["step"], failure["ranks"]) == (2, [2]) and "no sign of life for 8 s" in failure["message"]
    for host in ("host0", "host1"):
        assert json.loads((tmp_path / f"resumed-{host}.json").read_text()) == {"step": 1, "ranks": 2}
        assert_same_tensors(torch.load(tmp_path / f"final-{host}.pt"), unbroken.state_dict())

"""What a rank opens and sends does not grow with the world."""

import subprocess
import sys

from benchmarks.cluster import COLUMNS, ROWS, TENSORS
from tests.support.folders import ROOT

MODEL_MB = TENSORS * ROWS * COLUMNS * 4 / 1e6


def test_sixteen_ranks_need_few_sockets_rounds_and_bytes():
    command = [sys.executable, "-m", "benchmarks.cluster", "16"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    costs = {call: list(map(float, figures)) for call, _, *figures in rows}
    for call, most_rounds in {"first `save`": 16, "later `save`": 12, "`load`": 9}.items():
        _, sockets, rounds, sent, received = costs[call]
        assert 0 < sockets <= 9 and 0 < rounds <= most_rounds and max(sent, received) < MODEL_MB / 16, call
    usual_sockets, _, _, sent, _ = costs["the same, `everywhere=True`"]
    assert usual_sockets <= 4 and MODEL_MB < sent < 2.2 * MODEL_MB
    assert MODEL_MB / 2 < costs["`stream` to all"][3] < 1.2 * MODEL_MB
    assert costs["the same, of replicas"][3] < MODEL_MB / 16

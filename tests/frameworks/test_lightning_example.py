import re

import unshard
from tests.frameworks.integration_examples import python

EXAMPLE = "examples/lightning_trainer.py"


def test_two_sharded_devices_and_then_one(tmp_path):
    def run(*options):
        step, loss = re.search(r"step (\d+): loss (\S+)", python(EXAMPLE, tmp_path, *options)).groups()
        return int(step), float(loss)

    first = run("--devices", 2, "--epochs", 1, "--sharded")
    assert unshard.open(tmp_path / "last.ckpt").info.world_size == 2
    second = run("--devices", 1, "--epochs", 2)
    assert (first[0], second[0]) == (12, 12 + 24)
    assert second[1] < first[1] / 2

import unshard
from tests.frameworks.integration_examples import python
from tests.support.pretrained import served

EXAMPLE = "examples/trainer.py"


def test_one_process_and_then_two(tmp_path):
    python(EXAMPLE, tmp_path)
    torchrun = ("-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    python(*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", EXAMPLE, tmp_path, "--steps=6")
    assert [(one.step, one.world_size) for one in unshard.checkpoints(tmp_path / "run")] == [(4, 1), (6, 2)]
    assert served(tmp_path / "served") and unshard.diff(tmp_path / "served", tmp_path / "run").equal

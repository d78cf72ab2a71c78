"""Two ranks write, and one process and four ranks resume. The answer is an uninterrupted run of stock Lightning."""

import os
import shutil

import pytest
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO

import unshard
from tests.frameworks import lightning_jobs as jobs
from tests.frameworks.lightning_jobs import FROZEN, ODD, Task, trainer
from tests.frameworks.lightning_memory import measured_after
from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.converted import converted, cut_short
from tests.support.ranks import run_ranks
from unshard.errors import DamageError, UnsupportedError, UsageError
from unshard.integrations.lightning import UnshardCheckpointIO, load_from_checkpoint

OURS = ["plugin", "strategy", "strategy-file"]
WRITERS = [*OURS, "stock", "stock-sharded"]

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def two(root):
    return run_ranks(2, measured_after, jobs.write_all, root, timeout=500)


@pytest.fixture(scope="module")
def four(root, two):
    return run_ranks(4, measured_after, jobs.read_all, root, WRITERS, timeout=500)


@pytest.fixture(scope="module")
def uninterrupted():
    trainer("stock", 3).fit(task := Task())
    return jobs.weights(task)


@pytest.fixture
def file(root, two, tmp_path):
    return shutil.copy(root / "plugin/last.ckpt", tmp_path / "copy.ckpt")


def assert_resumed(result, uninterrupted):
    assert (result["steps"], result["note"]) == ([4, 5], ("saved at", 4))
    torch.testing.assert_close(result["weights"], uninterrupted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("kind", ["plugin", "strategy"])
def test_four_ranks_resume_what_two_saved(four, uninterrupted, kind, writer):
    for rank in four:
        assert_resumed(rank[kind, writer], uninterrupted)


@pytest.mark.parametrize("writer", WRITERS)
def test_one_process_resumes_what_two_saved(root, two, uninterrupted, writer):
    assert_resumed(jobs.resumed("plugin", root / writer / "last.ckpt"), uninterrupted)


def test_tensor_parallelism_and_wrappers(root, four, uninterrupted):
    task = load_from_checkpoint(Task, root / "2d/last.ckpt")
    torch.testing.assert_close(jobs.weights(task), uninterrupted, atol=1e-5, rtol=0)


def test_stock_lightning_resumes_from_the_plugin(file, uninterrupted):
    assert_resumed(jobs.resumed("stock", file), uninterrupted)


def test_nodes_may_have_their_own_disks(root, two, uninterrupted):
    for rank, found in enumerate(two):
        assert os.listdir(root / f"node{rank}") == ["last.ckpt"]
        assert_resumed(found["own disks"], uninterrupted)


@pytest.mark.parametrize("verb", ["validate", "test"])
@pytest.mark.parametrize("kind", ["plugin", "strategy"])
def test_evaluation_uses_the_checkpoint(two, four, kind, verb):
    task = Task()
    task.load_state_dict(two[0][kind]["weights"])
    assert four[0][kind, verb] == pytest.approx(task.loss(100).item(), abs=1e-5)


@pytest.mark.parametrize(("writer", "nodes"), [("plugin", 2), ("strategy", 2), ("strategy-file", 1)])
def test_the_topology_is_recorded(root, four, writer, nodes):
    saved_with = {"world_size": 2, "nodes": nodes}
    assert four[0]["plugin", writer]["saved_with"] == four[0]["strategy", writer]["saved_with"] == saved_with
    checkpoint = unshard.open(root / writer / "last.ckpt")
    assert (checkpoint.extra["saved_with"], checkpoint.info.world_size) == (saved_with, 2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_restoring_costs_no_private_copy(request, ranks):
    for found in request.getfixturevalue({2: "two", 4: "four"}[ranks]):
        growth = found["growth"]
        print(ranks, growth)
        assert growth["stock", "plugin"] > 2.8, "the meter must see Lightning's own copy, which is 3"
        assert growth["plugin", "plugin"] < 0.3
        moments = 2 / ranks  # this rank's share, which it needs anyway
        for writer in ("strategy", "plugin"):
            assert 0.8 * moments < growth["strategy", writer] < moments + 0.3


@pytest.mark.parametrize("writer", OURS)
def test_model_checkpoint_removes_older_ones(root, two, writer):
    assert sorted(os.listdir(root / writer)) == ["epoch=1-step=4.ckpt", "last.ckpt"]


def test_last_is_found_and_replaced_whatever_it_is(root, two):
    assert two[0]["mixed"] == [8, 9]
    assert not [name for name in os.listdir(root / "mixed") if name.startswith(".")]
    assert not (root / "mixed/last.ckpt").is_symlink()
    assert unshard.open(root / "mixed/last.ckpt").info.step == 2
    assert unshard.open(root / "mixed/epoch=4-step=10.ckpt").info.step == 10, "the link's target must stay as it was"


@pytest.mark.parametrize("writer", OURS)
def test_the_commands_read_it(root, two, writer):
    path = root / writer / "last.ckpt"
    assert_same_tensors(converted(path), two[0][writer]["weights"])
    assert command("verify", path).code == 0
    inspected = command("inspect", path)
    assert inspected.code == 0
    assert "embed" in inspected.out


def test_a_folder_has_optimizer_state_by_name_and_the_mesh(root, two):
    path = root / "strategy/last.ckpt"
    state = converted(path, "--part", "optimizer")
    moments = {name: tensor for name, tensor in state.items() if name.endswith(".exp_avg")}
    assert_same_tensors(moments, two[0]["strategy"]["moments"])
    info = unshard.open(path).info
    assert (info.world_size, info.step, dict(info.mesh)) == (2, 4, {"data_parallel": 2})


@pytest.mark.parametrize("writer", WRITERS)
def test_load_from_checkpoint(root, two, writer):
    task = load_from_checkpoint(Task, root / writer / "last.ckpt", seed=7)
    assert_same_tensors(task.state_dict(), two[0][writer]["weights"])
    assert (task.hparams.layers, task.hparams.seed, task.loaded["note"]) == (2, 7, ("saved at", 4))


def test_load_from_checkpoint_takes_lightnings_options(root, two, tmp_path):
    (tmp_path / "hparams.yaml").write_text("layers: 3\n")
    path, options = root / "strategy/last.ckpt", {"hparams_file": tmp_path / "hparams.yaml"}
    with pytest.raises(RuntimeError, match=r"Missing key.*layers\.2"):
        load_from_checkpoint(Task, path, **options)
    task = load_from_checkpoint(Task, path, strict=False, map_location="meta", **options)
    assert (len(task.net.layers), task.net.gate.weight.device.type) == (3, "meta")


def test_any_hyperparameter_comes_back_as_it_was(root, four, tmp_path):
    jobs.saved("plugin", tmp_path / "odd.ckpt", Task(odd=ODD))
    paths = [root / "odd.ckpt", root / "odd-weights.ckpt", tmp_path / "odd.ckpt"]
    for odd in [four[3]["odd"], *(load_from_checkpoint(Task, path, weights_only=False).hparams.odd for path in paths)]:
        assert odd == ODD
        assert list(map(type, odd.values())) == list(map(type, ODD.values()))
        assert odd["options"].inner.mode is jobs.Mode.FAST
    for path in paths:
        assert "net.gate.weight" in converted(path)
        with pytest.raises(UnsupportedError, match="weights_only=False"):
            load_from_checkpoint(Task, path)


def test_what_hooks_do_to_sharded_weights_counts(root, two, four):
    want = dict(two[0]["before editing"])
    del want[FROZEN]
    want["net.gate.weight"] = want["net.gate.weight"] * 2
    assert_same_tensors(converted(root / "edited.ckpt"), want)
    want |= {FROZEN: torch.arange(13.0), "net.norm.bias": want["net.norm.bias"] + 1}
    assert_same_tensors(four[0]["edited"], want)
    assert four[0]["steps without the frozen weight"] == [2, 3]


def test_a_callbacks_sharded_state_comes_back_whole(two, four):
    assert_same_tensors(four[3]["shadow"], {"copy": two[0]["shadow"], "rank": torch.tensor(0)})


def test_replicas_chooses_among_buffers_that_differ(root, two):
    assert converted(root / "drifted.ckpt")["net.scale"] == 1


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("dropped on save", "'net.gate.weight' in checkpoint['state_dict'], but not in"),
        ("sharded object", "checkpoint['hyper_parameters']['odd']"),
        ("dropped on load", "on_load_checkpoint has removed, renamed or reshaped 'net.gate.weight'"),
        ("drifted", "replicas="),
        ("untrusted", "weights_only=False"),
        ("other model", "The checkpoint lacks 3 tensors"),
        ("no optimizer", "holds no optimizer state"),
    ],
)
def test_every_rank_refuses(root, two, four, case, words):
    for found in two if case in two[0] else four:
        assert words in found[case]
    assert not list(root.glob("*dropped*"))


def test_training_leaves_the_mapped_file_alone(file):
    before = file.read_bytes()
    jobs.resumed("plugin", file)
    assert file.read_bytes() == before


def test_a_flipped_bit_is_found(file, two):
    data = bytearray(file.read_bytes())
    data[data.index(two[0]["plugin"]["weights"]["net.gate.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(DamageError, match="CRC"):
        jobs.resumed("plugin", file)


def test_what_is_no_checkpoint_is_named(file, tmp_path):
    cut_short(file)
    with pytest.raises(DamageError, match="truncated"):
        jobs.resumed("plugin", file)
    with pytest.raises(FileNotFoundError):
        jobs.resumed("plugin", tmp_path / "absent.ckpt")
    for name in ("plain.pt", "plain"):
        unshard.save(tmp_path / name, Task())
        with pytest.raises(UsageError, match="not from a Lightning Trainer"):
            load_from_checkpoint(Task, tmp_path / name)


def test_a_failed_save_destroys_nothing(file, tmp_path):
    before = file.read_bytes()
    with pytest.raises(AttributeError, match="local object"):
        UnshardCheckpointIO().save_checkpoint({"hook": lambda: None}, file)
    with pytest.raises(UsageError, match="is a folder, and not a checkpoint"):
        UnshardCheckpointIO().save_checkpoint({}, tmp_path)
    assert (os.listdir(tmp_path), file.read_bytes()) == ([file.name], before)


def test_the_plugin_saves_in_the_background(file, tmp_path):
    plugin = AsyncCheckpointIO(UnshardCheckpointIO())
    plugin.save_checkpoint(torch.load(file), tmp_path / "again.ckpt")
    plugin.teardown()
    assert command("diff", file, tmp_path / "again.ckpt").code == 0


def test_urls(uninterrupted):
    callback = jobs.checkpoints("memory://lightning/run")
    trainer("plugin", 2, [callback]).fit(Task())
    assert_resumed(jobs.resumed("plugin", callback.last_model_path), uninterrupted)
    with pytest.raises(FileNotFoundError):
        load_from_checkpoint(Task, "memory://lightning/run/epoch=0-step=2.ckpt")

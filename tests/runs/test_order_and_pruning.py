"""A run's folder as clusters leave it: the order of its checkpoints, what `keep` removes, and other tools' runs."""

import errno
import json
import multiprocessing
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import unshard
from tests.support.command import command
from tests.support.folders import DATA
from tests.support.ranks import run_ranks
from unshard.formats.sharded.reader import sealed
from unshard.storage.local.files import LocalFile

VERSION_1 = DATA / "version-1"


@pytest.fixture(autouse=True)
def _an_empty_run(tmp_path):
    os.mkdir(tmp_path / "run")


def model():
    return nn.Sequential(nn.Linear(2, 2))


def save(name, step=None, **options):
    return unshard.save(f"run/{name}", model(), extra={"step": step}, sync=False, **options)


def names():
    return [checkpoint.path.removeprefix("run/") for checkpoint in unshard.checkpoints("run")]


def optimizer_state():
    optimizer = torch.optim.Adam((net := model()).parameters())
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def put(name, value):
    Path("run", name).parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, f"run/{name}")


def with_dcp(step):
    dcp.save({"model": model().state_dict(), "step": step}, checkpoint_id=f"run/step-{step}", no_dist=True)
    return f"step-{step}"


def with_trainer(step):
    put(f"checkpoint-{step}/optimizer.pt", optimizer_state())
    save_file(model().state_dict(), f"run/checkpoint-{step}/model.safetensors")
    save_file(model().state_dict(), "run/model.safetensors")
    put("training_args.bin", {"epochs": 3})
    return f"checkpoint-{step}"


def with_verl(step):
    put(f"global_step_{step}/actor/model_world_size_1_rank_0.pt", model().state_dict())
    put(f"global_step_{step}/actor/optim_world_size_1_rank_0.pt", optimizer_state())
    put(f"global_step_{step}/data.pt", {"position": step})
    Path("run/latest_checkpointed_iteration.txt").write_text(str(step))
    return f"global_step_{step}"


def with_torch(step):
    put(f"epoch=0-step={step}.ckpt", {"state_dict": model().state_dict(), "global_step": step})
    return f"epoch=0-step={step}.ckpt"


@pytest.mark.parametrize("tool", [with_dcp, with_trainer, with_verl, with_torch])
def test_a_run_moves_from_another_tool_and_back(tool):
    first, second = tool(900), tool(1000)
    Path("run/logs").mkdir()
    Path("run/logs/train.log").write_text("loss 1.0")
    unshard.convert(f"run/{first}", "run/export-2000", to="sharded")
    assert unshard.latest("run") == f"run/{second}"
    unshard.load(unshard.latest("run"), model())
    save("step-950", 950, keep=1)  # after a rollback
    assert unshard.latest("run") == "run/step-950"
    third = tool(1100)
    assert unshard.latest("run") == f"run/{third}"
    assert [name for name in names() if "model" not in name and "export" not in name] == [
        first,
        second,
        "step-950",
        third,
    ]


def test_another_tools_note_of_its_last_save_counts():
    _, later = with_verl(20), with_verl(10)
    assert unshard.latest("run") == f"run/{later}"


def test_loose_files_are_resumed_from_as_their_folder():
    for step in (9, 10):
        put(f"model_step{step}.pt", {"model": model().state_dict(), "step": step})
        put(f"optimizer_step{step}.pt", optimizer_state())
    assert unshard.latest("run") == "run" and unshard.open("run").info.step == 10
    save("step-11", 11)
    assert unshard.latest("run") == "run/step-11"
    assert unshard.latest("run/step-11") == "run/step-11"


def test_models_in_no_known_order_are_refused():
    for name in ("llama-7b.pt", "llama-13b.pt"):
        put(name, model().state_dict())
    with pytest.raises(unshard.AmbiguityError, match="several models"):
        unshard.latest("run")


@pytest.mark.parametrize("suffix", ["", ".pt"])
def test_weights_alone_count_only_where_nothing_is_fuller(suffix):
    unshard.save(f"run/first{suffix}", model())
    assert unshard.latest("run") == f"run/first{suffix}"
    save("step-1")
    unshard.save(f"run/export{suffix}", model())
    assert unshard.latest("run") == "run/step-1"


def test_a_converted_step_with_its_optimizer_is_fuller_than_a_later_save_of_weights():
    torch.save({"model": model().state_dict(), "optimizer": optimizer_state(), "step": 1000}, "theirs.pt")
    unshard.convert("theirs.pt", "run/resume", to="sharded", part="all")
    unshard.save("run/step-1100", model())
    assert unshard.latest("run") == "run/resume"


@pytest.mark.parametrize("suffix", ["", ".pt", ".safetensors"])
def test_a_rollback_survives_a_copy(suffix, caplog):
    os.mkdir("original")
    for step in (10, 30, 20):
        unshard.save(f"original/step-{step}{suffix}", model(), sync=False)
    for name in sorted(os.listdir("original")):
        (shutil.copyfile if suffix else shutil.copytree)(f"original/{name}", f"run/{name}")
    assert names() == [f"step-{step}{suffix}" for step in (10, 30, 20)]
    assert unshard.diff("run", f"run/step-20{suffix}").equal
    assert f"'step-30{suffix}' has a higher step" in caplog.text


def test_version_1_sorts_by_what_it_recorded_and_before_later_saves():
    for step in (1000, 900):
        shutil.copy(VERSION_1 / "checkpoint.pt", f"run/step-{step}.pt")
        os.utime(f"run/step-{step}.pt", (5000 - step,) * 2)
    assert names() == ["step-900.pt", "step-1000.pt"]
    save("step-950.pt", keep=2)
    assert names() == ["step-900.pt", "step-1000.pt", "step-950.pt"]
    shutil.rmtree("run")
    for step, committed in ((3, 1e10), (2, 2e10)):
        manifest = Path(shutil.copytree(VERSION_1 / "sharded", f"run/step-{step}"), "unshard.json")
        document = json.loads(manifest.read_text()) | {"committed": committed}
        manifest.write_bytes(sealed({key: value for key, value in document.items() if key != "crc32"}))
    save("step-1")
    assert names() == ["step-3", "step-2", "step-1"]


@pytest.mark.parametrize(
    "pair",
    [
        "llama-7b llama-13b",
        "checkpoint-7b checkpoint-13b",
        "checkpoint-0.5b checkpoint-1.5b",
        "ckpt-4x7B ckpt-8x7B",
        "gemma-it-4bit gemma-it-8bit",
        "checkpoint-32k checkpoint-128k",
        "llama-2 llama-3",
        "run1 run2",
        "lr0.001 lr0.003",
        "lr1e-3 lr1e-4",
        "stage1 stage2",
        "resnet18.pt resnet50.pt",
        "model-v1 model-v2",
        "batch32 batch64",
        "2025-01-01 2025-01-02",
    ],
)
def test_keep_leaves_what_may_be_another_model_and_says_so(pair, caplog):
    for name in pair.split():
        unshard.save(Path(name).absolute(), model(), keep=1, sync=False)
    assert all(map(os.path.exists, pair.split()))
    assert f"keep= leaves {pair.split()[0]!r}" in caplog.text


@pytest.mark.parametrize(
    "pattern",
    ["{}", "model_{}.pt", "ep{0}-ba{0}", "global_step{}", "Iter_{}", "gpt_{}", "step-{}k", "epoch{0}step{0}loss0.{0}"],
)
def test_keep_prunes_what_is_called_a_step_or_recorded_as_one(pattern):
    for step in (90, 100, 110):
        save(pattern.format(step), step if "gpt" in pattern else None, keep=2)
    assert set(os.listdir("run")) == {pattern.format(100), pattern.format(110)}


def test_keep_does_not_reach_through_a_link(caplog):
    unshard.save("other/step-1", model())
    os.symlink("../other/step-1", "run/step-1")
    save("step-2", keep=1)
    assert unshard.verify("other/step-1").ok and "which is a link" in caplog.text


def test_a_link_to_a_neighbour_is_no_further_checkpoint_and_may_name_the_last():
    higher, later = with_torch(20), with_torch(10)
    os.symlink(higher, "run/best.ckpt")
    os.symlink(later, "run/last.ckpt")
    assert names() == [higher, later] and unshard.latest("run") == f"run/{later}"


def killed_at(operation, ending, name):
    original = getattr(os, operation)
    setattr(os, operation, lambda *paths: os._exit(9) if paths[-1].endswith(ending) else original(*paths))
    save(name, keep=2, overwrite=True)


def save_and_die(folder, *arguments):
    os.chdir(folder)
    killed_at(*arguments)


@pytest.mark.parametrize(
    ("operation", "ending", "killed", "retried"),
    [
        ("replace", "unshard.json", "step-3", "step-3"),
        ("replace", "unshard.json", "step-3", "step-4"),
        ("replace", "unshard.json", "step-2", "step-4"),
        ("rename", ".old", "step-3", "step-4"),  # between the commit and the pruning
        ("replace", ".pt", "step-3.pt", "step-4.pt"),
    ],
)
def test_what_a_killed_save_left_goes_before_the_next_is_written(operation, ending, killed, retried, monkeypatch):
    def files_of_weights():
        return [path for path in Path("run").rglob("*") if path.is_file() and b"0.weight" in path.read_bytes()]

    for step in (1, 2):
        save(f"step-{step}{Path(killed).suffix}", keep=2)
    steady = len(files_of_weights())
    run_ranks(1, save_and_die, os.getcwd(), operation, ending, killed, may_die=True)
    assert len(files_of_weights()) > steady
    counts, write = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: counts.append(len(files_of_weights())) or write(*arguments))
    save(retried, keep=2)
    assert counts[0] == steady and len(os.listdir("run")) == 2


@pytest.fixture
def paused_save(monkeypatch):
    """Starts a save in the background, which stops at its first write until the returned function is called."""
    reached, release, write = threading.Event(), threading.Event(), os.pwrite

    def pwrite(*arguments):
        if threading.current_thread().name == "unshard-save":
            reached.set()
            release.wait()
        return write(*arguments)

    def start(name):
        monkeypatch.setattr(os, "pwrite", pwrite)
        future = save(name, background=True)
        reached.wait()
        return lambda: release.set() or future.result()

    yield start
    release.set()


def in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_child_forked_during_a_background_save_does_not_wait_for_it(paused_save):
    save("step-1")
    finish = paused_save("step-2")
    in_a_fork(lambda: unshard.load(unshard.latest("run"), model()))
    finish()


def test_pruning_spares_the_save_of_a_running_job(paused_save):
    finish = paused_save("step-2")
    in_a_fork(lambda: save("step-3", keep=2))
    finish()
    assert names() == ["step-2", "step-3"]


def test_of_two_saves_to_one_path_the_earlier_raises(paused_save):
    finish = paused_save("step-2")
    in_a_fork(lambda: save("step-2", 7))
    with pytest.raises(unshard.StorageError, match="took over"):
        finish()
    assert unshard.load("run/step-2", model()).extra == {"step": 7}
    assert len([path for path in Path("run").rglob("*") if path.is_file()]) == 3


def test_a_manifest_that_another_job_replaces_while_it_is_read_is_not_called_damaged(monkeypatch):
    save("step-1", 10**12)
    Path("run/step-1/.unshard.json.claims.unshard-partial").mkdir()  # as a kill leaves it, so the next save looks

    def replaced_first(file, read_all=LocalFile.read_all):
        monkeypatch.setattr(LocalFile, "read_all", read_all)
        save("step-1", 1, overwrite=True)
        return read_all(file)

    monkeypatch.setattr(LocalFile, "read_all", replaced_first)
    save("step-2", keep=2)
    assert unshard.load("run/step-1", model()).extra == {"step": 1} and len(names()) == 2


def test_an_incomplete_copy_is_skipped_but_never_taken_for_a_first_launch(caplog):
    for step in (1, 2):
        save(f"step-{step}")
    next(Path("run/step-2").glob("*.safetensors")).unlink()
    assert unshard.latest("run") == "run/step-1" and "Skipping 'step-2'" in caplog.text
    Path("run/step-1/unshard.json").write_text("")
    with pytest.raises(unshard.DamageError, match="No checkpoint in run is complete"):
        unshard.latest("run")


def test_one_unfinished_save_of_another_tool_is_a_first_launch_and_two_are_not():
    os.unlink(f"run/{with_dcp(1)}/.metadata")
    assert unshard.latest("run") is None
    os.unlink(f"run/{with_dcp(2)}/.metadata")
    with pytest.raises(unshard.DamageError, match="lost in a copy"):
        unshard.latest("run")


def beside_unreadable_things(folder):
    os.chdir(folder)
    if os.geteuid() == 0:
        save("step-0"), unshard.load(unshard.latest("run"), model()), unshard.inspect("run")  # to import everything
        shutil.rmtree("run/step-0")
        os.chroot(".")
        os.chmod("/", 0o755), os.chmod("run", 0o777), os.seteuid(65534)
    os.mkdir("run/lost+found", 0)
    Path("run/agent.log").write_text("hello")
    os.chmod("run/agent.log", 0)
    for step in (1, 2, 3):
        save(f"step-{step}", step, keep=2)
    assert unshard.latest("run") == "run/step-3" and names() == ["step-2", "step-3"]
    assert unshard.load("run", model()).extra["step"] == unshard.inspect("run")["step"] == 3
    os.chmod("run/step-3", 0)
    for call in (unshard.latest, unshard.inspect, lambda run: unshard.load(run, model())):
        with pytest.raises(unshard.StorageError, match=r"step-3.*Permission denied"):
            call("run")
    save("step-4", 4, keep=1)
    assert unshard.latest("run") == "run/step-4"
    os.chmod("run/step-3", 0o755), os.rmdir("run/lost+found")


def test_an_unreadable_neighbour_is_passed_over_and_an_unreadable_checkpoint_is_not(tmp_path):
    run_ranks(1, beside_unreadable_things, tmp_path)


def test_a_mount_that_cannot_rename_is_refused_before_anything_is_written(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    unshard.save("model.pt", model())
    monkeypatch.setattr(os, "rename", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(unshard.StorageError, match=r"Mountpoint for S3.*s3://"):
        unshard.convert("model.pt", "run/model.safetensors")
    monkeypatch.delattr(os, "pwrite")
    for name in ("step-1", "step-1.pt"):
        with pytest.raises(unshard.StorageError, match=r"Mountpoint for S3.*s3://"):
            save(name)
    assert not os.listdir("run")


def test_a_mount_that_cannot_write_out_of_order_is_refused(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(unshard.StorageError, match=r"write them out of order.*s3://"):
        save("step-1")
    assert not os.listdir("run")


def test_a_save_does_not_read_again_what_it_has_seen(monkeypatch):
    for step in range(10):
        save(f"step-{step}")
    read, original = set(), LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda file, *rest: read.add(str(file)) or original(file, *rest))
    save("step-10")
    assert read == {"run/step-9/unshard.json"}


def save_on_nodes(root, nodes, step):
    os.makedirs(folder := root / nodes[dist.get_rank()], exist_ok=True)
    os.chdir(folder)
    listed, listdir = [], os.listdir
    os.listdir = lambda path: listed.append(path) or listdir(path)
    save(f"step-{step}", step, keep=2)
    count = sum(str(path).startswith("run") for path in listed)
    return count, unshard.latest("run")


def test_the_order_holds_when_rank_0_moves_to_a_new_disk_and_only_one_rank_of_a_disk_lists_it(tmp_path):
    for step in (8, 9):
        (of_leader, _), (of_follower, _) = run_ranks(2, save_on_nodes, tmp_path, "aa", step)
        assert of_leader > 0 and of_follower == 0
    assert [path for _, path in run_ranks(3, save_on_nodes, tmp_path, "baa", 5)] == ["run/step-5"] * 3
    assert sorted(os.listdir("a/run")) == ["step-5", "step-8", "step-9"]


def test_the_list_command():
    with_dcp(100)
    for step in (200, 300):
        save(f"step-{step}", step)
    os.unlink("run/step-300/unshard.json")
    rows = json.loads(command("list", "run", "--json").out)
    sizes = [sum(file.stat().st_size for file in Path(row["path"]).rglob("*") if file.is_file()) for row in rows]
    assert [list(row.values()) for row in rows] == [
        ["run/step-100", 100, "torch.distributed.checkpoint", 1, sizes[0], True],
        ["run/step-200", 200, "unshard", 1, sizes[1], True],
        ["run/step-300", 300, None, None, sizes[2], False],
    ]
    assert command("list", "run").out.splitlines()[-1].endswith("incomplete")
    assert names() == ["step-100", "step-200"] and unshard.checkpoints("absent") == []
    assert command("list", "absent").code == command("list", "run", "run").code == 2


@pytest.mark.parametrize("ending", ["", ".pt"])
def test_keep_leaves_the_step_that_is_linked_as_the_best(ending, caplog):
    for step in (1, 2):
        save(f"step-{step}{ending}", step)
    os.symlink(f"step-1{ending}", f"run/best{ending}")
    os.symlink(f"step-2{ending}", f"run/last{ending}")
    for step in (3, 4):
        save(f"step-{step}{ending}", step, keep=1)
    assert unshard.verify(f"run/best{ending}").ok and "is a link to it" in caplog.text
    assert names() == [f"step-1{ending}", f"step-4{ending}"]


@pytest.mark.parametrize("form", ["step_{}.pt", "step-{}/model.pt"])
def test_steps_in_thousands_and_millions_are_ordered_by_their_value(form):
    steps = ["500", "1k", "1.5k", "1700", "900K", "1M"]
    for step in steps:
        put(form.format(step), {"model": model().state_dict(), "optimizer": optimizer_state()})
    assert names() == [form.format(step).partition("/")[0] for step in steps]
    assert [checkpoint.step for checkpoint in unshard.checkpoints("run")] == [500, 1000, 1500, 1700, 900_000, 10**6]
    assert unshard.diff("run", "run/" + form.format("1M")).equal


def test_of_one_step_the_checkpoint_with_an_optimizer_is_the_latest(caplog):
    def save_with_optimizer(name):
        unshard.save(f"run/{name}", net := model(), torch.optim.Adam(net.parameters()), extra={"step": 5}, sync=False)

    save_with_optimizer("step-5")
    save("ema-step-5", 5)
    assert unshard.latest("run") == "run/step-5" and not caplog.text
    save_with_optimizer("critic-5")
    with pytest.raises(unshard.AmbiguityError, match="two models of one step"):
        unshard.latest("run")


@pytest.mark.parametrize("key", ["step", "global_step", "epoch"])
def test_stages_of_different_steps_are_refused(key):
    def put_stages(folder, *steps):
        for stage, step in enumerate(steps):
            put(f"{folder}/stage{stage}.pt", {"model": {f"{stage}.weight": torch.full((2, 2), step)}, key: step})

    put_stages("step-5", 5, 5, 5)
    put_stages("step-6", 6, 5, 5)
    with pytest.raises(unshard.DamageError, match=f"{key!r} is 5 in stage1.pt and 6 in stage0.pt"):
        unshard.open("run/step-6")
    assert len(unshard.open("run/step-6", mixed_steps=True).model) == 3
    assert unshard.latest("run") == "run/step-5"
    with pytest.raises(unshard.DamageError, match="the step in the path is 5"):
        unshard.open(["run/step-5/stage0.pt", "run/step-6/stage1.pt", "run/step-6/stage2.pt"])

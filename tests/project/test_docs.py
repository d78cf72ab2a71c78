"""Every example in the README and the docs runs: here, in a file of examples/, or in the test that has its title."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import unshard
from tests.support.command import command
from tests.support.docs import BLOCKS, PAGES, run_example
from tests.support.files import saved, saved_dcp
from tests.support.folders import ROOT
from tests.support.layouts import adam, new_net, start
from tests.support.models import batch, loss_of
from tests.support.ranks import run_ranks
from tests.support.s3 import s3_server
from tests.support.tiny import adapted, tiny

# The layout that a page's blocks run in; None for one process without a group.
LAYOUTS = {
    **dict.fromkeys(("average-and-compare.md", "commands.md", "get-model-back.md", "serve.md", "stores.md")),
    **dict.fromkeys(("README.md", "gradients.md", "migrate.md", "reference.md", "resume.md", "stream.md"), "fsdp2"),
    "evaluate.md": "gpipe",
}


def untitled(page, *languages):
    return [block.code for block in BLOCKS if (block.page, block.title) == (page, "") and block.language in languages]


def command_lines(page):
    lines = re.findall(r"(?m)^(?:\$ )?unshard (.*)", "".join(untitled(page, "sh", "console")))
    return [shlex.split(line, comments=True) for line in lines]


def new_scheduler():
    return torch.optim.lr_scheduler.StepLR(adam(new_net().parameters()), 1)


def save_with_dcp(folder):
    job = start("fsdp2")
    job.train(range(1))
    model, optimizer = get_state_dict(job.model, job.optimizer)
    scheduler = new_scheduler().state_dict()
    dcp.save({"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 1000}, checkpoint_id=folder)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The paths that the docs speak of, here and in S3."""
    folder = tmp_path_factory.mktemp("docs")
    run_ranks(2, save_with_dcp, folder / "run/step-1000")
    for step in (800, 900):
        unshard.save(folder / f"run/step-{step}", new_net(step))
    unshard.save(folder / "base-model", new_net(), to="hf")
    (folder / "base-model/config.json").write_text(json.dumps({"model_type": "net"}))
    for node in range(2):
        ignored = shutil.ignore_patterns(f"__{1 - node}_*")
        shutil.copytree(folder / "run/step-1000", folder / f"node{node}", ignore=ignored)
    with s3_server() as server, pytest.MonkeyPatch.context() as patch:
        (folder / "aws").write_text("[profile research]\naws_access_key_id=test\naws_secret_access_key=test\n")
        for name, value in (server.environment | {"AWS_CONFIG_FILE": str(folder / "aws")}).items():
            patch.setenv(name, value)
        for bucket in ("runs", "models"):
            server.client.create_bucket(Bucket=bucket)
        for path in (folder / "run/step-1000").iterdir():
            for prefix in ("llama/step-1000", "step-1000"):
                server.client.put_object(Bucket="runs", Key=f"{prefix}/{path.name}", Body=path.read_bytes())
        yield folder


def prepare_a_fine_tune():
    """Puts a transformers model, which is returned, in place of the `Net` in the working folder."""
    for folder in ("run", "base-model"):
        shutil.rmtree(folder)
    tiny("LlamaForCausalLM").save_pretrained("base-model")
    model, with_lora = tiny("LlamaForCausalLM", seed=1), adapted(tiny("LlamaForCausalLM"), target_modules=["q_proj"])
    saved_dcp("run/step-1000", {"model": model.state_dict()})
    with_lora.save_pretrained("adapter")
    saved("peft/model.pt", with_lora.state_dict())
    shutil.copy("adapter/adapter_config.json", "peft")
    return model


def run_blocks(page, **given):
    job = start(LAYOUTS[page] or "plain", seed=1)
    names = {"unshard": unshard, "torch": torch, "Net": new_net, "tokens": batch(0)[0], "loss_fn": loss_of}
    names |= {"model": job.model, "schedule": job.model, "optimizer": job.optimizer, "scheduler": new_scheduler()}
    names |= {"stage": getattr(job.model, "_stage", None), **given}
    names["worker"] = SimpleNamespace(reload_weights=lambda weights_iterator, **_: dict(weights_iterator))
    for block in untitled(page, "python"):
        if "loss.backward()" in block:
            names["loss"] = loss_of(job.model(batch(0)[0]), batch(0)[1])
        if "unshard.convert(" in block:
            Path("model.safetensors").unlink(missing_ok=True)
        exec(block, names)


def run_blocks_in(folder, page):
    os.chdir(folder)
    run_blocks(page)


@pytest.mark.parametrize("page", [page for page in PAGES if untitled(page, "python") or command_lines(page)])
def test_blocks_without_a_title_run(prepared, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))
    given = {"model": prepare_a_fine_tune()} if page == "serve.md" else {}
    if page == "reference.md":  # whose loop takes the last step that was saved
        for step in (800, 900):
            shutil.rmtree(f"run/step-{step}")
    for words in command_lines(page):
        outcome = command(*words, *["--overwrite"] * (words[0] == "convert"))
        assert outcome.code == (words[0] == "diff" and "run/step-900" in words), (words, outcome.err)
    if LAYOUTS[page]:
        run_ranks(2, run_blocks_in, Path.cwd(), page)
    else:
        run_blocks(page, **given)


@pytest.mark.slow
def test_the_slurm_script(prepared, monkeypatch):
    """On one node, with shell functions in place of the two commands of Slurm."""
    store = fsspec.filesystem("s3", skip_instance_cache=True)
    for path in store.find("models"):
        store.rm(path)
    unshard.convert(prepared / "run/step-800", "s3://models/base")
    slurm = {"BASH_FUNC_scontrol%%": "() { echo 127.0.0.1; }", "BASH_FUNC_srun%%": '() { "$@"; }'}
    for name, value in (slurm | {"SLURM_NNODES": "1", "SLURM_JOB_ID": "1", "PET_LOCAL_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    run_example("Slurm")
    assert unshard.diff(prepared / "run/step-1000", "s3://models/llama", dtype="bfloat16").equal


def test_blocks_with_a_title_are_run_elsewhere():
    def unindented(text):
        return re.sub(r"(?m)^ +", "", text)

    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    for block in BLOCKS:
        assert block.language in ("python", "sh", "console"), block
        if block.title.startswith("examples/"):
            example = unindented((ROOT / block.title).read_text())
            assert all(unindented(lines) in example for lines in block.code.split("\n\n")), block
            assert f'"{block.title}"' in tests, block
        else:
            assert not block.title or f'run_example("{block.title}"' in tests, block


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:examples|tests|benchmarks)/[\w./-]*)`", PAGES[page])
    assert not [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_into_the_docs_lead_somewhere(name):
    """`make docs` checks those within them."""
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", (ROOT / name).read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (ROOT / target).read_text())
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_leads_to_every_page():
    assert {page for page in PAGES if f"(docs/{page})" not in PAGES["README.md"]} == {"README.md", "index.md"}

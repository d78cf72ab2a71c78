"""The docs' Python blocks and command lines run. Those of the integrations are tested as parts of their examples."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import unshard
from tests.support.command import command
from tests.support.layouts import adam, new_net, start
from tests.support.models import batch, loss_of
from tests.support.ranks import run_ranks
from tests.support.s3 import s3_server

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
# The layout that a page's blocks run in; None for one process without a group.
LAYOUTS = {
    "README.md": "fsdp2",
    "average-and-compare.md": None,
    "evaluate.md": "gpipe",
    "from-dcp.md": "fsdp2",
    "get-model-back.md": None,
    "gradients.md": "fsdp2",
    "resume.md": "fsdp2",
    "scale.md": None,
    "stores.md": None,
    "stream.md": "fsdp2",
}
# Their commands need a framework's checkpoint, so only their options are checked.
FRAMEWORK_PAGES = ("deepspeed.md", "recipes.md")


def python_blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", PAGES[page])


def command_lines(page):
    lines = re.findall(
        r"(?m)^(?:    |\$ )?unshard ((?:convert|average|inspect|verify|diff) .*)", PAGES[page].replace("\\\n", "")
    )
    return [shlex.split(line, comments=True) for line in lines if "SOURCE" not in line]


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
    from peft import LoraConfig, get_peft_model

    folder = tmp_path_factory.mktemp("docs")
    run_ranks(2, save_with_dcp, folder / "run/step-1000")
    for step in (800, 900):
        unshard.save(folder / f"run/step-{step}", new_net(step))
    unshard.save(folder / "base-model", new_net(), to="hf")
    (folder / "base-model/config.json").write_text(json.dumps({"model_type": "net"}))
    adapted = get_peft_model(new_net(), LoraConfig(r=2, target_modules=["fc"]))
    adapted.save_pretrained(folder / "adapter")
    shutil.copy(folder / "adapter/adapter_config.json", folder / "run")
    torch.save(adapted.state_dict(), folder / "run/model.pt")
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


def run_blocks(page):
    job = start(LAYOUTS[page] or "plain", seed=1)
    names = {"unshard": unshard, "torch": torch, "Net": new_net, "tokens": batch(0)[0]}
    names |= {"model": job.model, "schedule": job.model, "optimizer": job.optimizer}
    names["scheduler"], names["worker"] = (
        new_scheduler(),
        SimpleNamespace(reload_weights=lambda weights_iterator, **_: dict(weights_iterator)),
    )
    for block in python_blocks(page):
        if "loss.backward()" in block:
            names["loss"] = loss_of(job.model(batch(0)[0]), batch(0)[1])
        if "unshard.convert(" in block and not dist.is_initialized():
            Path("model.safetensors").unlink(missing_ok=True)
        exec(block, names)


def run_blocks_in(folder, page):
    os.chdir(folder)
    run_blocks(page)


@pytest.mark.parametrize("page", [page for page in PAGES if page in LAYOUTS or python_blocks(page)])
def test_page(prepared, tmp_path, monkeypatch, page):
    assert python_blocks(page) or command_lines(page)
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))
    for words in command_lines(page):
        outcome = command(*words, *["--overwrite"] * (words[0] == "convert"))
        assert outcome.code == (words[0] == "diff" and "run/step-900" in words), (words, outcome.err)
    if LAYOUTS[page]:
        Path("model.safetensors").unlink(missing_ok=True)
        run_ranks(2, run_blocks_in, Path.cwd(), page)
    else:
        run_blocks(page)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in LAYOUTS and command_lines(page)])
def test_other_commands_have_real_options(page):
    assert page in FRAMEWORK_PAGES
    for words in command_lines(page):
        assert "does not exist" in command(*words).err or "cannot be read" in command(*words).err, words


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", PAGES[page])):
        assert (folder / target).exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", PAGES[Path(target).name or page]) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    assert page == "README.md" or f"docs/{page}" in PAGES["README.md"]

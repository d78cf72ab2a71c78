"""hf:// against a mock of the Hub on loopback, and what other drivers share with it."""

import json
import time
from collections import Counter
from types import SimpleNamespace

import fsspec
import huggingface_hub
import pytest
import torch
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from huggingface_hub import constants
from safetensors.torch import load_file, save, save_file

import unshard
from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.hub import hub_server
from unshard.storage.remote import store

WEIGHTS = {f"layers.{index}.weight": torch.arange(1.5e6).reshape(1000, -1) + index for index in range(4)}
DATA = save(WEIGHTS)
CONFIG = b'{"model_type": "made-up"}'
FILES = {"model.safetensors": DATA, "config.json": CONFIG, "tokenizer_config.json": b"{}"}


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(store, "time", SimpleNamespace(sleep=(pauses := []).append))
    return pauses


@pytest.fixture
def hub(tmp_path, monkeypatch, pauses):
    with hub_server() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.chdir(tmp_path)
        hub.push("org/model", FILES)
        yield hub


def test_a_model_takes_few_calls_and_its_own_bytes_and_the_token_stays_with_the_hub(hub, tmp_path):
    unshard.convert("hf://org/model", "out")
    assert_same_tensors(load_file("out/model.safetensors"), WEIGHTS)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "made-up"
    assert hub.count("api") == 2 and hub.count("resolve") <= 4 and hub.sent < 1.01 * len(DATA)
    assert set(hub.requests) == {("api", True), ("resolve", True), ("cdn", False)}


@pytest.mark.parametrize("option", ["like", "config"])
def test_a_reference_costs_only_headers_and_small_files(hub, tmp_path, option):
    save_file(WEIGHTS, "own.safetensors")
    unshard.convert("own.safetensors", "out", **{option: "hf://org/model"})
    assert (tmp_path / "out/tokenizer_config.json").exists() and hub.sent < 20_000


def test_a_base_gives_only_what_is_missing(hub):
    own = {name: -tensor for name, tensor in list(WEIGHTS.items())[:3]}
    save_file(own, "own.safetensors")
    unshard.convert("own.safetensors", "out.safetensors", fill_from="hf://org/model")
    assert_same_tensors(load_file("out.safetensors"), WEIGHTS | own)
    assert hub.sent < 0.26 * len(DATA)


def test_revisions_and_subfolders(hub):
    other = {"weight": torch.ones(3)}
    commit = hub.push("org/model", {"last/model.safetensors": save(other)}, "refs/pr/7")
    for url in ("org/model@refs/pr/7/last", "org/model@refs%2Fpr%2F7", f"org/model@{commit}/last/model.safetensors"):
        assert unshard.open(f"hf://{url}").model["weight"].torch().equal(other["weight"])


def test_a_push_and_an_expired_address_change_nothing_during_a_read(hub):
    opened = unshard.open("hf://org/model")
    hub.push("org/model", {"model.safetensors": save({name: -tensor for name, tensor in WEIGHTS.items()})})
    hub.signature += 1
    assert_same_tensors({name: tensor.torch() for name, tensor in opened.model.items()}, WEIGHTS)
    assert unshard.open("hf://org/model").model["layers.1.weight"][0, 0].numpy() == -1


def test_the_local_cache_is_used_after_a_later_commit_and_offline(hub, monkeypatch):
    for name in FILES:
        huggingface_hub.hf_hub_download("org/model", name, endpoint=hub.url)
    hub.push("org/model", FILES | {"generation_config.json": b"{}"})
    hub.requests.clear()
    unshard.convert("hf://org/model", "online.safetensors")
    assert hub.count("api") == len(hub.requests) == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    unshard.convert("hf://org/model", "offline.safetensors")
    assert len(hub.requests) == 2
    for name in ("online", "offline"):
        assert_same_tensors(load_file(f"{name}.safetensors"), WEIGHTS)
    with pytest.raises(unshard.StorageError, match="HF_HUB_OFFLINE is set"):
        unshard.inspect("hf://org/other")


@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=70'}, {"Retry-After": "70"}])
def test_a_limit_on_requests_is_waited_out(hub, pauses, caplog, header):
    limited = ["api", "cdn"]
    hub.spoil = lambda kind: (limited.remove(kind) or (429, header)) if kind in limited else None
    assert list(unshard.inspect("hf://org/model")["model"]) == list(WEIGHTS)
    assert [round(pause) for pause in pauses] == [70, 70] and "Waiting 70 s" in caplog.text


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("hf://org/absent", "no such repository"),
        ("hf://org/model@absent", "no such revision"),
        ("hf://org/model/absent/model.pt", "does not exist"),
        ("hf://model", "hf://org/model"),
    ],
)
def test_what_is_not_there(hub, pauses, source, words):
    outcome = command("inspect", source)
    assert outcome.code == 2 and words in outcome.err and not pauses


@pytest.mark.parametrize("option", [None, "--like", "--config", "--fill-from"])
def test_a_bare_name_gets_the_url_to_use_and_asks_nobody(hub, option):
    save_file({"weight": torch.ones(3)}, "own.safetensors")
    before = ["inspect", "own.safetensors", option] if option else ["inspect"]
    assert "write hf://org/model" in command(*before, "org/model").err
    assert "hf://" not in command(*before, "org/model.safetensors").err + command(*before, "./model").err
    assert not hub.requests


def test_a_gated_model(hub):
    hub.spoil = lambda kind: (403, {"X-Error-Code": "GatedRepo"}) if kind == "resolve" else None
    with pytest.raises(unshard.StorageError, match="is gated"):
        unshard.inspect("hf://org/model")


class Buffered(AbstractFileSystem):
    """A driver as fsspec's manual has it written, whose files read ahead. Its first read is refused with a 429."""

    protocol, cachable, seen = "buffered", False, Counter()

    def info(self, path, **_):
        self.seen["calls"] += 1
        time.sleep(0.01)
        if not path.endswith("model.safetensors"):
            raise FileNotFoundError(path)
        return {"name": path, "type": "file", "size": len(DATA), "etag": self.seen["version"] + 1}

    def ls(self, path, **_):
        return []

    def _open(self, path, mode="rb", **_):
        return BufferedFile(self, path, mode)


class BufferedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        seen = self.fs.seen
        seen["reads"] += 1
        time.sleep(0.01)
        if seen["reads"] == 1:
            error = OSError("Too many requests")
            error.response = SimpleNamespace(status_code=429, headers={"Retry-After": "3"})
            raise error
        seen["bytes"] += end - start
        seen["version"] += seen["reads"] == seen["replaced at"]
        return DATA[start:end]


def test_any_driver_fetches_no_more_than_is_needed_and_shares_its_look_ups(tmp_path, pauses):
    fsspec.register_implementation("buffered", Buffered, clobber=True)
    seen = Buffered.seen
    unshard.convert("buffered://store/model.safetensors", tmp_path / "out.safetensors", memory="64MB")
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), WEIGHTS)
    assert seen["bytes"] < 1.01 * len(DATA) and seen["calls"] < seen["reads"] and round(pauses[0]) == 3

    seen["replaced at"] = 2 * seen["reads"] - 1  # the very last read
    with pytest.raises(unshard.StorageError, match="changed while"):
        unshard.convert("buffered://store/model.safetensors", tmp_path / "torn.safetensors", memory="64MB")

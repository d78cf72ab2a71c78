"""No command prints the login or the query of a URL, wherever in its arguments that stands."""

import fsspec
import pytest
import torch

import unshard
from tests.support.command import command
from unshard.messages import printable
from unshard.storage.remote import drivers
from unshard.storage.remote.fsspec_store import PlainStore
from unshard.storage.remote.urls import Route

LOGINS = ["me:SECRET@", "me:SE/SECRET@", "me:SE@SECRET@", "SECRET@", ":SECRET@", ""]
QUERIES = ["?sig=SECRET", "?a=1&X-Amz-Signature=SECRET%2F.x", "?SECRET"]


@pytest.mark.parametrize("query", QUERIES)
@pytest.mark.parametrize("login", LOGINS)
def test_a_url_keeps_all_but_its_credentials(login, query):
    for frame in ("{}", "only in {}: w", "got '{}'.", "See {}. Ask a@b?"):
        assert printable(frame.format(f"https://{login}host:80/a.pt{query}")) == frame.format("https://host:80/a.pt")


def test_other_text_stays_as_it_is():
    for text in ("hf://org/model@v2/a.pt", "http://host:80/a@b", "s3://bucket/12:00@x", "a?b=c", "me:you@host"):
        assert printable(text) == text


@pytest.fixture
def served(monkeypatch, tmp_path):
    """Makes `https://host/...` a folder in memory, whatever the login."""
    store = PlainStore(Route("", "memory", "", ""), "host", {})
    monkeypatch.setattr(drivers, "connect", lambda *_: store)
    torch.save({"x": torch.ones(1)}, "b.pt")
    unshard.save("memory://host/run/step-1.pt", torch.nn.Linear(2, 2))
    yield
    fsspec.filesystem("memory").rm("/host", recursive=True)


@pytest.mark.parametrize(
    "line",
    [
        "diff FILE b.pt",
        "diff FILE b.pt --json",
        "inspect FILE --json",
        "verify FILE",
        "list RUN",
        "list RUN --json",
        "convert b.pt out.pt --lke FILE",
        "convert b.pt out.pt --memory FILE",
        "FILE",
    ],
)
def test_no_command_prints_them(served, line):
    urls = {"FILE": "run/step-1.pt", "RUN": "run"}
    words = [f"https://me:SECRET@host/{urls[word]}?sig=SECRET" if word in urls else word for word in line.split()]
    _, out, err = command(*words)
    assert out + err and "SECRET" not in out + err

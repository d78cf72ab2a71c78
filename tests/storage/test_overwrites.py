"""On every store, an overwrite that fails or comes late leaves a whole checkpoint, and the right one."""

import itertools
import time
from email.utils import formatdate

import fsspec
import pytest
import torch
from torch import nn

import unshard
from tests.support.clouds import cloud
from unshard.storage.remote import store as stores
from unshard.storage.remote.store import Store


@pytest.fixture
def place(request):
    """A folder's URL, and the options that lead there."""
    if request.param == "s3":
        yield request.getfixturevalue("bucket").url, {}
    elif request.param == "memory":
        yield "memory://overwrites", {}
        fsspec.filesystem("memory").rm("/overwrites", recursive=True)
    else:
        with cloud(request.param) as (_, options):
            yield f"{request.param}://bucket", {"storage_options": options}


def model(value, width=8):
    layer = nn.Linear(width, width)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, value)
    return layer


def values_in(url, options):
    return {float(value) for tensor in unshard.open(url, **options).model.values() for value in tensor.torch().unique()}


@pytest.mark.parametrize(("name", "to"), [("last.pt", None), ("last", "sharded"), ("last", "hf")])
@pytest.mark.parametrize(
    "place", ["memory", *(pytest.param(name, marks=pytest.mark.slow) for name in ("s3", "gs", "az"))], indirect=True
)
def test_a_store_that_stops_taking_writes_at_any_request(place, name, to, monkeypatch):
    (root, options), attempt, outcomes = place, Store.attempt, set()
    writing = {"to": to, "overwrite": True, **({"max_shard_size": 100} if to else {}), **options}
    for allowed in itertools.count():
        url, writes = f"{root}/{allowed}/{name}", itertools.count()

        def failing(store, verb, *arguments, writes=writes, allowed=allowed):
            if verb in ("write", "remove") and next(writes) >= allowed:
                raise unshard.StorageError("The store is down.")
            return attempt(store, verb, *arguments)

        unshard.save(url, model(1), **writing)
        with monkeypatch.context() as patch:
            patch.setattr(Store, "attempt", failing)
            try:
                unshard.save(url, model(2), **writing)
                break
            except unshard.StorageError:
                pass
        (value,) = values_in(url, options)
        outcomes.add(value)
        unshard.save(url, model(3), **writing | {"to": to and "sharded"})
        assert values_in(url, options) == {3}
    assert values_in(url, options) == {2} and 1 in outcomes and (to != "hf" or 2 in outcomes)


def test_a_copy_that_fails_in_azure_loses_nothing():
    with cloud("az") as (server, given):
        options, server.copies_fail = {"storage_options": given}, True
        for url, value in itertools.product(("az://bucket/last.pt", "az://bucket/last"), (1, 2)):
            unshard.save(url, model(value, 2000), overwrite=True, **options)  # in several blocks
            assert values_in(url, options) == {value}
        unshard.save("az://bucket/served", model(1), to="hf", **options)
        with pytest.raises(unshard.StorageError, match="its copy as failed"):
            unshard.save("az://bucket/served", model(2), to="hf", overwrite=True, **options)
        assert values_in("az://bucket/served", options) == {2}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("place", ["s3", "gs", "az"], indirect=True)
def test_a_late_request_does_not_put_the_older_jobs_file_back(place, exists, monkeypatch):
    (root, options), put_in_place = place, Store.put_in_place
    url = f"{root}/run/last.pt"

    def overtaken(store, path, permit, write):
        def late(condition):
            monkeypatch.setattr(Store, "put_in_place", put_in_place)
            with monkeypatch.context() as patch:  # what the store has already accepted cannot be taken back
                patch.setattr(type(store), "delete", sparing_staged_files(type(store).delete))
                patch.setattr("unshard.storage.base.Claims.names", held_claims)
                unshard.save(url, model(3), overwrite=True, **options)
            write(condition)

        put_in_place(store, path, permit, late if permit else write)

    def sparing_staged_files(delete):
        return lambda store, path: None if path.endswith("/new") else delete(store, path)

    def held_claims(claims):
        return [name for name in claims.folder.afresh().children() if claims.stands(name)]

    if exists:
        unshard.save(url, model(1), **options)
    monkeypatch.setattr(Store, "put_in_place", overtaken)
    with pytest.raises(unshard.StorageError, match="took over"):
        unshard.save(url, model(2), overwrite=True, **options)
    assert values_in(url, options) == {3}


def test_a_store_without_conditions_is_written_without(bucket):
    for name, value in itertools.product(("last.pt", "last"), (1, 2)):
        bucket.proxy.spoil = lambda request: (
            501 if request.method != "GET" and {"if-match", "if-none-match"} & request.headers.keys() else None
        )
        unshard.save(f"{bucket.url}/{name}", model(value), overwrite=True)
        assert values_in(f"{bucket.url}/{name}", {}) == {value}


@pytest.mark.parametrize("as_date", [False, True])
def test_s3_is_left_alone_for_as_long_as_it_asks(bucket, monkeypatch, tmp_path, as_date):
    torch.save(model(1).state_dict(), tmp_path / "a.pt")
    faults, waits = iter([503]), []
    bucket.proxy.spoil = lambda request: next(faults, None)
    bucket.proxy.retry_after = formatdate(time.time() + 300, usegmt=True) if as_date else "300"
    monkeypatch.setattr(stores.time, "sleep", waits.append)
    unshard.convert(tmp_path / "a.pt", f"{bucket.url}/a.pt")
    assert 200 < max(waits) < 301

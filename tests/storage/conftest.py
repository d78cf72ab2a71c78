import pytest
import torch

from tests.storage.samples import save_sharded
from tests.support.ranks import run_ranks
from tests.support.s3 import Bucket, s3_server
from unshard.storage.remote import store


@pytest.fixture(scope="session")
def server():
    with s3_server() as server:
        yield server


@pytest.fixture
def bucket(server, monkeypatch):

    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(store, "PAUSES", (0.001,) * 4)
    server.proxy.spoil, server.proxy.page_size = lambda request: None, None
    server.proxy.retry_after = None
    server.proxy.requests.clear()
    return Bucket(server)


@pytest.fixture(scope="session")
def dcp_folder(tmp_path_factory):
    """`samples.weights()` and two optimizer states for each, from four ranks."""
    folder = tmp_path_factory.mktemp("dcp")
    run_ranks(4, save_sharded, folder)
    return folder


@pytest.fixture
def flat_file(tmp_path):
    """Eight tensors that are views of one storage, so that one checksum covers them all."""
    flat = torch.randn(8 * 50_000, generator=torch.Generator().manual_seed(0))
    torch.save({f"w{index}": part for index, part in enumerate(flat.chunk(8))}, tmp_path / "flat.pt")
    return tmp_path / "flat.pt"

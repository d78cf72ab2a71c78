"""Settings and fixtures for all tests. Fixtures import what they need, since not every environment has it."""

import os
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

# Everything stays on loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # gcsfs reads this at import, and would ask Google for a bucket's kind
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
)

# A shell starts background jobs with SIGINT ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The checkpoints of one real job of four ranks, a folder for each layout. Tests copy what they change."""
    from tests.support.ranks import run_ranks
    from tests.support.saved_job import write_checkpoints

    folder = tmp_path_factory.mktemp("job")
    run_ranks(4, write_checkpoints, folder)
    return folder


@pytest.fixture(scope="session")
def dcp_folder(tmp_path_factory):
    """`stored_weights.weights()` and two optimizer states for each, from four ranks."""
    from tests.support.ranks import run_ranks
    from tests.support.stored_weights import save_sharded

    folder = tmp_path_factory.mktemp("dcp")
    run_ranks(4, save_sharded, folder)
    return folder


@pytest.fixture
def flat_file(tmp_path):
    """Eight tensors that are views of one storage, so that one checksum covers them all."""
    import torch

    flat = torch.randn(8 * 50_000, generator=torch.Generator().manual_seed(0))
    torch.save({f"w{index}": chunk for index, chunk in enumerate(flat.chunk(8))}, tmp_path / "flat.pt")
    return tmp_path / "flat.pt"


@pytest.fixture(scope="session")
def server():
    from tests.support.s3 import s3_server

    with s3_server() as server:
        yield server


@pytest.fixture
def bucket(server, monkeypatch):
    """A new bucket in the S3 mock, whose proxy spoils nothing yet."""
    from tests.support.s3 import Bucket
    from unshard.storage.remote import store

    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(store, "PAUSES", (0.001,) * 4)
    server.proxy.spoil, server.proxy.page_size = lambda request: None, None
    server.proxy.retry_after = None
    server.proxy.requests.clear()
    return Bucket(server)

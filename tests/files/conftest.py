import pytest

from tests.files.jobs import write_checkpoints
from tests.support.ranks import run_ranks


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The checkpoints of one real job of four ranks, a folder for each layout. Tests copy what they change."""
    folder = tmp_path_factory.mktemp("job")
    run_ranks(4, write_checkpoints, folder)
    return folder

"""gcsfs and adlfs, against mocks on loopback."""

import json
import subprocess
import sys

import pytest

import unshard
from tests.support.clouds import cloud
from tests.support.compare import assert_same_tensors
from tests.support.models import Net
from unshard.storage.remote.clouds import AzureStore, GoogleStore


@pytest.mark.parametrize("suffix", ["", ".pt"])
@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_run_with_brackets_in_its_path(scheme, suffix):
    run = f"{scheme}://bucket/run[lr=3e-4]"
    with cloud(scheme) as (server, options):
        assert unshard.latest(run, storage_options=options) is None
        for step in (1, 2):
            unshard.save(f"{run}/step-{step}{suffix}", Net(step), keep=1, storage_options=options)
        path, net = unshard.latest(run, storage_options=options), Net()
        unshard.load(path, net, storage_options=options)
        assert_same_tensors(net.state_dict(), Net(2).state_dict())
        assert {name.split("/")[1] for name in server.objects} == {f"step-2{suffix}"}
        assert len(server.objects) == (1 if suffix else 3)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_pruning_spares_a_file_that_another_job_replaces_at_the_last_moment(scheme, monkeypatch):
    kind = {"gs": GoogleStore, "az": AzureStore}[scheme]

    def late(store, path, entry, delete=kind.delete_version):
        unshard.save(f"{scheme}://{path}", Net(7), overwrite=True, storage_options=options)
        delete(store, path, entry)

    monkeypatch.setattr(kind, "delete_version", late)
    with cloud(scheme) as (_, options):
        for step in (1, 2):
            unshard.save(f"{scheme}://bucket/run/step-{step}.pt", Net(step), keep=1, storage_options=options)
        unshard.load(f"{scheme}://bucket/run/step-1.pt", net := Net(), storage_options=options)
        assert_same_tensors(net.state_dict(), Net(7).state_dict())


def test_a_save_to_google_needs_no_right_to_list_the_run():
    with cloud("gs") as (server, options):
        server.denied.add("run/")
        unshard.save("gs://bucket/run/step-1.pt", Net(), storage_options=options)
        assert list(server.objects) == ["run/step-1.pt"]
        with pytest.raises(unshard.StorageError, match="Check the credentials"):
            unshard.latest("gs://bucket/run", storage_options=options)


EXITING = """
import json, sys, torch, unshard
model = torch.nn.Linear(1500, 1500)
torch.nn.init.ones_(model.weight)
unshard.save("gs://bucket/run/step-1", model, background=True, storage_options=json.loads(sys.argv[1]))
"""


def test_exit_waits_for_a_background_save_to_google():
    with cloud("gs") as (_, options):
        done = subprocess.run([sys.executable, "-c", EXITING, json.dumps(options)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert unshard.open("gs://bucket/run/step-1", storage_options=options).model["weight"].numpy().min() == 1

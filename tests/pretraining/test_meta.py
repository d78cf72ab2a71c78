"""Meta's own Llama code, with a file for each of two model-parallel ranks."""

import json

import pytest
import torch
import torch.distributed as dist

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import converted, refused, succeeds
from tests.support.pretrained import TOKENS, outputs, served
from tests.support.ranks import run_ranks

PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 50, "multiple_of": 8}
PARAMS |= {"norm_eps": 1e-3, "rope_theta": 5e5, "use_scaled_rope": True}


def save_consolidated(folder):
    from fairscale.nn.model_parallel import initialize_model_parallel
    from llama_models.llama3.args import ModelArgs
    from llama_models.llama3.model import Transformer

    initialize_model_parallel(2)
    model = Transformer(ModelArgs(max_batch_size=1, max_seq_len=32, **PARAMS))
    for number, (name, parameter) in enumerate(model.named_parameters()):
        torch.manual_seed(number if "norm" in name else 100 * (1 + dist.get_rank()) + number)
        parameter.data.normal_(std=0.4)
    torch.save(model.state_dict(), folder / f"consolidated.{dist.get_rank():02}.pth")
    return model(TOKENS, 0).clone()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meta")
    (folder / "params.json").write_text(json.dumps(PARAMS))
    return folder, run_ranks(2, save_consolidated, folder)[0]


def test_it_needs_no_option(job):
    folder, logits = job
    succeeds("convert", folder, "out")
    torch.testing.assert_close(outputs(served("out")), logits, atol=1e-5, rtol=0)
    assert_same_tensors(converted("out", "--like", folder), converted(folder))
    model = type(served("out"))(served("out").config)
    unshard.load(folder, model)
    assert torch.equal(outputs(model), outputs(served("out")))


def test_a_missing_rank_and_an_unknown_setting(job, tmp_path):
    (tmp_path / "part").mkdir()
    (tmp_path / "part/consolidated.00.pth").symlink_to(job[0] / "consolidated.00.pth")
    (tmp_path / "part/params.json").write_text(json.dumps(PARAMS))
    refused("A shard is missing", "convert", "part", "out")
    (tmp_path / "part/consolidated.01.pth").symlink_to(job[0] / "consolidated.01.pth")
    (tmp_path / "part/params.json").write_text(json.dumps(PARAMS | {"use_qk_norm": True}))
    refused("use_qk_norm", "convert", "part", "out")

"""torchtitan's trainer with unshard's checkpoint manager."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers

import unshard
from tests.frameworks.trainer_jobs import tokenizer
from tests.latest.titan_jobs import STEPS, train
from tests.support.pretrained import TOKENS, outputs, served
from tests.support.ranks import Died, run_ranks

SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def write_assets(theta=5e5):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "num_attention_heads": 16}
    rotation = {"rope_type": "llama3", "rope_theta": theta, **SCALING}
    config = transformers.LlamaConfig(
        vocab_size=2048, rms_norm_eps=1e-5, max_position_embeddings=65536, rope_parameters=rotation, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained("assets")
    tokenizer().save_pretrained("assets")


@pytest.fixture(autouse=True)
def assets(_in_an_empty_folder):
    write_assets()
    rng = random.Random(0)
    texts = (" ".join(f"t{rng.randrange(2, 50)}" for _ in range(20)) for _ in range(40))
    Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def losses(folder, **settings):
    return train(folder, **settings)[1]


def dying_in_the_second_save(folder):
    if dist.get_rank() == 1:
        write = os.pwrite
        os.pwrite = lambda *call: os._exit(9) if (folder / "checkpoint/step-2/unshard.json").exists() else write(*call)
    with pytest.raises(Exception, match=r"rank 1|Connection"):
        train(folder, ema=True)


def test_a_run_goes_on_after_its_own_manager_and_after_a_kill(tmp_path):
    options = {"ema": True, "last_save_model_only": False}
    want = run_ranks(2, losses, tmp_path / "unbroken", **options)[0]
    assert sorted(os.listdir("unbroken/checkpoint")) == ["step-4", f"step-{STEPS}"]

    run_ranks(2, losses, tmp_path / "theirs", ours=False, stop=2, **options)
    assert run_ranks(2, losses, tmp_path / "theirs", **options)[0] == want[2:]

    assert run_ranks(2, dying_in_the_second_save, tmp_path / "killed", may_die=True) == [None, Died(9)]
    assert run_ranks(2, losses, tmp_path / "killed", **options)[0] == want[2:]
    ends = (unshard.open(f"{run}/checkpoint/step-{STEPS}").extra["ema"] for run in ("killed", "unbroken"))
    assert all(ours.torch().equal(theirs.torch()) for ours, theirs in zip(*map(dict.values, ends), strict=True))


def test_a_run_goes_on_with_more_ranks(tmp_path):
    """torchtitan's loader cannot, so it starts afresh, as it does with torchtitan's own manager."""
    run_ranks(1, losses, tmp_path / "ours", stop=2)
    run_ranks(1, losses, tmp_path / "theirs", ours=False, stop=2)
    options = {"exclude_from_loading": ["dataloader"]}
    want = run_ranks(2, losses, tmp_path / "theirs", ours=False, **options)[0]
    assert run_ranks(2, losses, tmp_path / "ours", **options)[0] == want and len(want) == STEPS - 2


@torch.no_grad()
def logits(trainer):
    engine = trainer.engine
    with engine.parallelism_context.activate_spmd():
        return engine.model_parts[0](TOKENS[0], positions=torch.arange(TOKENS.shape[1]))[None]


def from_and_to_hugging_face(folder, stop):
    return logits(train(folder, stop=stop, initial_load_in_hf=True, last_save_in_hf=True)[0])


def test_it_starts_from_a_folder_and_ends_with_one_that_serves(tmp_path):
    for stop, folder in ((0, "assets"), (STEPS, f"run/checkpoint/step-{STEPS}")):
        got = run_ranks(2, from_and_to_hugging_face, tmp_path / "run", stop)[0]
        torch.testing.assert_close(outputs(served(folder)), got, atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == "t1"


def trained_as_in_the_docs(folder):
    return logits(train(folder, as_in_docs=True)[0])


def test_the_docs_manager(tmp_path):
    got = run_ranks(1, trained_as_in_the_docs, tmp_path / "run")[0]
    torch.testing.assert_close(outputs(served(f"run/checkpoint/step-{STEPS}")), got, atol=1e-4, rtol=0)


def refused(folder):
    with pytest.raises(unshard.MismatchError, match="rotary base is 500000"):
        train(folder, last_save_in_hf=True)


def test_assets_of_another_model_are_refused_before_training(tmp_path):
    write_assets(theta=1e4)
    run_ranks(1, refused, tmp_path / "run")

"""The folder of a fine-tune computes what was trained."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import command, refused, saved, saved_dcp, succeeds
from tests.support.pretrained import assert_serves, config_of, outputs, served, tensors_of
from tests.support.tiny import DELTA_NET, adapted, randomised, tiny


def base(name="LlamaForCausalLM", **settings):
    tiny(name, **settings).save_pretrained("base")
    return served("base")


def test_whose_config_and_tokenizer_win():
    base().save_pretrained("given")
    model = randomised(served("base", rope_parameters={"rope_type": "default", "rope_theta": 50.0}))
    model.generation_config.eos_token_id = 7
    model.save_pretrained("tuned")
    for folder in ("base", "tuned", "given"):
        Path(folder, "tokenizer_config.json").write_text(json.dumps({"eos_token": folder}))
    Path("base/chat_template.jinja").write_text("of another tokenizer")

    succeeds("convert", "tuned", "own", "--like", "base")
    assert_serves("own", model)
    assert served("own").generation_config.eos_token_id == 7
    assert "tuned" in Path("own/tokenizer_config.json").read_text()

    assert "rope_theta (50.0, not 10000.0)" in succeeds("convert", "tuned", "kept", "--config", "given").err
    assert_serves("kept", model)
    assert "tuned" in Path("kept/tokenizer_config.json").read_text()

    succeeds("convert", "tuned", "other", "--config", "given", "--no-same-config")
    assert served("other").config.rope_parameters["rope_theta"] == 1e4
    assert "tuned" in Path("other/tokenizer_config.json").read_text()


@pytest.mark.parametrize("option", ["--config", "--like"])
@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_stay(option, tied):
    model = base(tie_word_embeddings=tied)
    model.resize_token_embeddings(53, mean_resizing=False)
    succeeds("convert", saved_dcp("run", {"model": randomised(model).state_dict()}), "out", option, "base")
    assert config_of("out")["vocab_size"] == 53
    assert_serves("out", model)


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_reward_model_keeps_its_class(with_lora):
    base()
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=1)
    if with_lora:
        (model := adapted(model, target_modules=["q_proj"], task_type="SEQ_CLS")).save_pretrained("run")
        succeeds("convert", "run", "out", "--merge-lora", "--fill-from", "base")
    else:
        succeeds("convert", saved("run.pt", randomised(model).state_dict()), "out", "--like", "base")
    assert config_of("out")["architectures"] == ["LlamaForSequenceClassification"]
    assert_serves("out", model)


@pytest.mark.parametrize("kind", ["T5", "MT5", "UMT5", "LongT5", "SwitchTransformers"])
@pytest.mark.parametrize("says_tied", [False, True])
@pytest.mark.parametrize("has_own_head", [False, True])
@pytest.mark.parametrize("is_published", [False, True])
def test_a_tie_that_also_scales_the_logits_is_never_changed(kind, says_tied, has_own_head, is_published):
    tiny(f"{kind}ForConditionalGeneration", decoder_start_token_id=0).save_pretrained("base")
    config = config_of("base") | {"tie_word_embeddings": says_tied, "transformers_version": "4.30.0"}
    config.pop("scale_decoder_outputs", None)
    Path("base/config.json").write_text(json.dumps(config))
    model = getattr(transformers, config["architectures"][0]).from_pretrained("base")
    model.lm_head.weight = torch.nn.Parameter(model.shared.weight.detach() + 0.1 * has_own_head)
    if not is_published:
        model.config.save_pretrained("base")
    arguments = "convert", saved_dcp("run", {"model": model.state_dict()}), "out", "--config", "base"
    if says_tied and has_own_head and (is_published or kind == "SwitchTransformers"):
        refused("the scale of its logits", *arguments)
    else:
        succeeds(*arguments)
        assert_serves("out", model)


@pytest.mark.parametrize("kind", ["Qwen3_5", "Qwen3_5Moe"])
@pytest.mark.parametrize("is_whole", [True, False])
def test_an_adapter_for_the_text_model_of_a_multimodal_base(kind, is_whole):
    tiny(f"{kind}ForConditionalGeneration", text_config=DELTA_NET).save_pretrained("whole")
    text = transformers.AutoModelForCausalLM.from_pretrained("whole")
    text.save_pretrained("text")
    scales = {"model.layers.1.self_attn.q_proj": 20}
    (model := adapted(text, target_modules=["q_proj", "in_proj_qkv"], alpha_pattern=scales)).save_pretrained("run")
    succeeds("convert", "run", "out", "--merge-lora", "--fill-from", "whole" if is_whole else "text")
    assert_serves("out", model)


def test_a_base_does_not_replace_trained_experts():
    model = randomised(base("Qwen3MoeForCausalLM"))
    succeeds("convert", saved("run.pt", model.state_dict()), "out", "--fill-from", "base")
    assert_serves("out", model)


ADAPTERS = {
    "tied": ("LlamaForCausalLM", {"tie_word_embeddings": True}, {"target_modules": ["q_proj"]}),
    "dora": ("LlamaForCausalLM", {}, {"target_modules": ["q_proj"], "use_dora": True}),
    "experts": ("Qwen3MoeForCausalLM", {}, {"target_modules": "all-linear"}),
    "renamed experts": (
        "MixtralForCausalLM",
        {},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "renamed head": ("GPTNeoXForCausalLM", {}, {"target_modules": ["dense"], "modules_to_save": ["lm_head"]}),
    "vision and text": ("LlavaForConditionalGeneration", {}, {"target_modules": ["v_proj"]}),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_out_in_and_merged(kind):
    name, settings, lora = ADAPTERS[kind]
    model = adapted(base(name, **settings), **lora)
    assert not torch.allclose(outputs(model), outputs(served("base")), atol=1e-3)

    model.save_pretrained("theirs")
    unshard.save("ours", model, to="hf", trainable_only=True)
    assert torch.equal(outputs(peft.PeftModel.from_pretrained(served("base"), "ours")), outputs(model))

    other = adapted(randomised(served("base")), **lora)
    unshard.load("base", other)
    unshard.load("theirs", other)
    assert torch.equal(outputs(other), outputs(model))

    unshard.save("run/step-1", model)
    succeeds("convert", "run", "whole", "--merge-lora")
    succeeds("convert", "theirs", "filled", "--merge-lora", "--fill-from", "base")
    assert_serves("whole", model)
    assert tensors_of("whole").keys() == tensors_of("base").keys()
    assert_same_tensors(tensors_of("filled"), tensors_of("whole"))


def test_a_tokenizer_alone_keeps_the_trained_config():
    base()
    Path("base/tokenizer_config.json").write_text("{}")
    model = served("base", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    model.resize_token_embeddings(53, mean_resizing=False)
    unshard.save("run", model)
    refused("whose model has 50 tokens, and this one has 53", "convert", "run", "other", "--config", "base")

    Path("tokenizer").mkdir()
    Path("tokenizer/tokenizer_config.json").write_text('{"eos_token": "new"}', encoding="utf-8-sig")
    assert not succeeds("convert", "run", "out", "--config", "tokenizer").err
    assert_serves("out", model)
    assert json.loads(Path("out/tokenizer_config.json").read_text()) == {"eos_token": "new"}


def test_a_bases_config_loses_nothing():
    base("MistralForCausalLM", pad_token_id=None, sliding_window=None)
    settings = {"pad_token_id": 3, "id2label": {0: "bad", 1: "good"}, "sliding_window": 4}
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", **settings)
    unshard.save("run", model)
    succeeds("convert", "run", "out", "--config", "base")
    assert_serves("out", model)
    assert (served("out").config.pad_token_id, served("out").config.id2label) == (3, {0: "bad", 1: "good"})


@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "LlavaForConditionalGeneration"])
def test_the_config_of_another_type_is_refused(name):
    tiny(name).config.save_pretrained("other")
    unshard.save("run", base())
    with pytest.raises(unshard.MismatchError, match="the checkpoint's own for 'llama'"):
        unshard.convert("run", "out", config="other")


def test_a_config_with_too_few_layers_is_refused():
    base(num_hidden_layers=1)
    source = saved("run.pt", tiny("LlamaForCausalLM").state_dict())
    refused("would ignore 9 tensors.*model.layers.1.", "convert", source, "out", "--config", "base")


@pytest.mark.parametrize("trained", [None, ["embed_tokens"]])
def test_frozen_rows_of_added_tokens_are_saved(trained):
    (model := base()).resize_token_embeddings(53, mean_resizing=False)
    model = adapted(model, target_modules=["q_proj"], modules_to_save=trained)
    unshard.save("run", model, trainable_only=True)
    unshard.convert("run", "out", merge_lora=True, fill_from="base")
    assert_serves("out", model)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_added_tokens_trained_in_full():
    def resized():
        (model := served("base")).resize_token_embeddings(53, mean_resizing=False)
        return adapted(model, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])

    base()
    (model := resized()).save_pretrained("theirs")
    succeeds("convert", "theirs", "out", "--merge-lora", "--fill-from", "base")
    assert tensors_of("out").keys() == tensors_of("base").keys()
    assert_serves("out", model)
    unshard.load("theirs", other := resized())
    assert torch.equal(outputs(other), outputs(model))

    unshard.save("run", model)
    succeeds("convert", "run", "ours", "--include", "*.lora_*", "--include", "*.modules_to_save.*")
    unshard.load("ours", other := resized())
    assert torch.equal(outputs(other), outputs(model))


@pytest.mark.parametrize("order", [("base", "untied"), ("untied", "base")])
def test_a_tied_and_an_untied_folder_meet_in_either_order(order):
    tied, untied = base(tie_word_embeddings=True), tiny("LlamaForCausalLM", seed=1, rms_norm_eps=0.5)
    untied.save_pretrained("untied")
    refused("rms_norm_eps", "average", *order, "-o", "out")
    succeeds("average", *order, "-o", "out", "--no-same-config")
    torch.testing.assert_close(served("out").lm_head.weight, (tied.lm_head.weight + untied.lm_head.weight) / 2)
    assert "only in" not in command("diff", *order).out

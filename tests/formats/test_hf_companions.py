"""The files that go into a Hugging Face folder with the weights, and those that never do."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

import unshard
from tests.support.tiny import adapted, tiny

KEY = "hf_" + "x" * 34


def write(folder, files):
    for name, contents in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, str):
            path.write_text(contents)
        else:
            (save_file if name.endswith(".safetensors") else torch.save)(contents, path)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def llama():
    model = tiny("LlamaForCausalLM")
    model.save_pretrained("base")
    return model


OWN = {"config.json", "generation_config.json", "model.safetensors"}


def test_a_models_folder_is_copied_whole(llama):
    kept = dict.fromkeys(("tokenizer_config.json", "normalizer.json", "1_Pooling/config.json", "new_kind.json"), "{}")
    kept |= {
        "LICENSE": "text",
        "large.table": "x" * (5 << 20),
        "2_Dense/model.safetensors": {"linear.weight": torch.ones(2, 2)},
    }
    kept |= {"vocab.json": '{\n"password": 12345\n}'}
    state = {name: tensor.clone() for name, tensor in llama.state_dict().items()}
    left = dict.fromkeys(("trainer_state.json", ".env", "runs/events.out.tfevents.1", "model.gguf", "data/a.txt"), "{}")
    left |= {"training_args.bin": {"lr": 1}, "original/params.json": "{}", "notes.txt": f"use {KEY}"}
    left |= {"kaggle.json": "{}", "wandb_key.txt": "0" * 40, "generated_predictions.txt": "text", "mlflow.db": "rows"}
    left |= {"best/model.safetensors": state, "best/config.json": "{}", "ema.pt": state}
    write("base", kept | left)
    unshard.convert("base/model.safetensors", "out", dtype="bfloat16")
    assert files_in("out") == OWN | kept.keys()
    assert all(Path("out", name).read_bytes() == Path("base", name).read_bytes() for name in kept)


def test_a_run_gives_only_what_its_tokenizer_leads_to(llama):
    llama.save_pretrained("run/checkpoint-2")
    settings = {"auto_map": {"AutoTokenizer": ["mine.Tokenizer", None]}, "vocab_file": "/data/words.bpe"}
    needed = {
        "tokenizer_config.json": json.dumps(settings),
        "mine.py": "from .helper import x",
        "helper.py": "",
        "words.bpe": "a",
    }
    needed["helper.py"] = "x = 1"
    write("run", needed | {"train.py": "pass", "README.md": "text"})
    unshard.convert("run", "out")
    assert files_in("out") == OWN | needed.keys()


def test_no_credential_goes_along(llama):
    config = json.loads(Path("base/config.json").read_text()) | {"wandb": {"api_key": "SECRET"}, "own_setting": 3}
    write(
        "base",
        {"config.json": json.dumps(config), "tokenizer_config.json": json.dumps({"token": KEY, "eos_token": "</s>"})},
    )
    write("script", {"config.json": '{"lr": 1, "data": "SECRET"}', "model.safetensors": {"a.weight": torch.ones(2)}})
    for source in ("base", "script"):
        unshard.convert(source, f"{source}-out")
        contents = b"".join(path.read_bytes() for path in Path(f"{source}-out").iterdir())
        assert b"SECRET" not in contents and KEY.encode() not in contents
    assert json.loads(Path("base-out/config.json").read_text())["own_setting"] == 3
    assert json.loads(Path("base-out/tokenizer_config.json").read_text()) == {"eos_token": "</s>"}


def test_an_overwrite_leaves_no_file_of_the_earlier_model(llama):
    write(
        "base",
        {"tokenizer_config.json": "{}", "chat_template.jinja": "old", "1_Pooling/config.json": "{}", "x.cfg": "old"},
    )
    unshard.convert("base", "out")
    write("out", {"my-notes.txt": "mine"})
    tiny("LlamaForCausalLM", 1).save_pretrained("new")
    unshard.convert("new", "out", overwrite=True)
    assert files_in("out") == OWN | {"my-notes.txt"}


def test_a_folder_keeps_its_config_only_if_it_is_named(llama):
    write("base", {"tokenizer_config.json": "{}"})
    torch.save((trained := tiny("LlamaForCausalLM", 1)).state_dict(), "trained.pt")
    with pytest.raises(unshard.UsageError, match="has none to replace it"):
        unshard.convert("trained.pt", "base", overwrite=True)
    unshard.convert("trained.pt", "base", overwrite=True, config="base")
    assert files_in("base") == OWN | {"tokenizer_config.json"}
    assert torch.equal(transformers.LlamaForCausalLM.from_pretrained("base").lm_head.weight, trained.lm_head.weight)


def test_a_save_records_custom_code(llama, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.syspath_prepend(Path("modules").absolute())
    config = json.loads(Path("base/config.json").read_text())
    config |= {"architectures": ["Toy"], "auto_map": {"AutoModelForCausalLM": "toy.Toy"}}
    code = {
        "toy.py": "from .parent import Parent\nclass Toy(Parent): pass\n",
        "parent.py": "from transformers import LlamaForCausalLM as Parent\n",
    }
    write("base", code | {"config.json": json.dumps(config)})
    unshard.save("step", transformers.AutoModelForCausalLM.from_pretrained("base", trust_remote_code=True))
    unshard.convert("step", "out")
    assert {name: Path("out", name).read_text() for name in code} == code
    Path("base/toy.py").unlink()
    with pytest.raises(unshard.UnsupportedError, match=r"names the code in 'toy\.py'"):
        unshard.convert("base", "lacking")


def test_a_headers_metadata_goes_through():
    save_file({"a.weight": torch.ones(2)}, "in.safetensors", {"modelspec.title": "Mine", "ss_api_key": "SECRET"})
    unshard.convert("in.safetensors", "out.safetensors", dtype="bfloat16")
    with safe_open("out.safetensors", "pt") as file:
        assert file.metadata()["modelspec.title"] == "Mine" and "SECRET" not in str(file.metadata())


def tokenizer(folder, added=("<end>", "<turn>"), **special):
    decoder = {str(number): {"content": text} for number, text in enumerate(added, 1)}
    write(folder, {"tokenizer_config.json": json.dumps({"added_tokens_decoder": decoder, **special})})


def test_a_bases_config_gets_the_special_tokens_that_training_changed():
    tiny("LlamaForCausalLM", pad_token_id=None).save_pretrained("base")
    tokenizer("base", eos_token="<end>")
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", pad_token_id=1)
    (model := adapted(base, peft.LoraConfig, target_modules=["q_proj"], task_type="SEQ_CLS")).save_pretrained("run")
    tokenizer("run", eos_token="<turn>", pad_token={"content": "<end>"})
    unshard.convert("run", "out", merge_lora=True, fill_from="base")
    padded = torch.tensor([[5, 6, 1], [7, 1, 1]])
    served = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    torch.testing.assert_close(served(padded).logits, model(padded).logits)
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [2, 1]


WORDS = {"<pad>": 0, "<end>": 1, "a": 2, "stop": 3}


@pytest.mark.parametrize(
    "file, vocabulary",
    [
        ("tokenizer.json", {"model": {"vocab": WORDS}}),
        ("tokenizer.json", {"model": {"vocab": [[word, -1.0] for word in WORDS]}}),
        ("vocab.json", WORDS),
    ],
)
@pytest.mark.parametrize("adapter, beside", [("run", "run"), ("run/lora_adapter", "run/huggingface")])
def test_an_ordinary_word_that_training_made_the_end_ends_a_text(file, vocabulary, adapter, beside):
    (base := tiny("LlamaForCausalLM")).save_pretrained("base")
    adapted(base, target_modules=["q_proj"]).save_pretrained(adapter)
    tokenizer("base", ["<end>"], eos_token="<end>")
    tokenizer(beside, ["<end>"], eos_token="stop")
    with pytest.raises(unshard.UnsupportedError, match="eos_token is 'stop'"):
        unshard.convert(adapter, "out", merge_lora=True, fill_from="base")
    write(beside, {file: json.dumps(vocabulary)})
    unshard.convert(adapter, "out", merge_lora=True, fill_from="base")
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [3, 1]
    assert json.loads(Path("out/tokenizer_config.json").read_text())["eos_token"] == "stop"


def test_a_processor_brings_its_template_beside_the_trained_tokenizer(llama):
    llama.save_pretrained("run")
    write("run", {"tokenizer_config.json": "{}"})
    write("base", dict.fromkeys(("tokenizer_config.json", "preprocessor_config.json", "chat_template.json"), "{}"))
    unshard.convert("run", "out", config="base")
    assert {"preprocessor_config.json", "chat_template.json"} <= files_in("out")


def test_a_save_records_classes_that_are_registered(llama, monkeypatch):
    write("code", {"registered.py": "import transformers\nclass Mine(transformers.LlamaForCausalLM): pass\n"})
    monkeypatch.syspath_prepend(Path("code").absolute())
    from registered import Mine

    Mine.register_for_auto_class("AutoModelForCausalLM")
    unshard.save("ours", model := Mine(llama.config), to="hf")
    model.save_pretrained("theirs")
    assert files_in("ours") == files_in("theirs")
    assert len({str(json.loads(Path(one, "config.json").read_text())["auto_map"]) for one in ("ours", "theirs")}) == 1


@pytest.mark.parametrize("what", ["token", "label"])
def test_rows_that_mean_different_things_are_not_averaged(what):
    for folder, words in (("a", ("yes", "no")), ("b", ("no", "yes"))):
        labels = {"id2label": dict(enumerate(words))} if what == "label" else {}
        tiny("LlamaForSequenceClassification", **labels).save_pretrained(folder)
        tokenizer(folder, words if what == "token" else ())
    with pytest.raises(unshard.MismatchError, match=f"The {what} . is 'yes' in a and 'no' in b"):
        unshard.average(["a", "b"], "out")

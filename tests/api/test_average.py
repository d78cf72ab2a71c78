"""`average`, against torch's arithmetic in float64."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import refused, saved, saved_dcp, state, succeeds
from tests.support.folders import flip_byte
from tests.support.models import Net
from tests.support.ranks import run_ranks
from tests.support.saved_job import stepped
from tests.support.tiny import tiny


def mean_of(states, weights=None, dtype=None):
    weights, result = weights or [1] * len(states), dict(states[-1])
    for name, last in result.items():
        if last.is_floating_point():
            total = sum(weight * one[name].double() for weight, one in zip(weights, states, strict=True))
            result[name] = (total / sum(weights)).to(dtype or last.dtype)
    return result


def averaged(*arguments):
    outcome = succeeds("average", *arguments, "-o", "mean.safetensors", "--overwrite", "--no-sync")
    return {name: tensor.clone() for name, tensor in load_file("mean.safetensors").items()}, outcome.err


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=5e-7, rtol=0)


def test_any_formats_and_world_sizes(job):
    first, last = Net(1).state_dict(), Net(2).state_dict()
    last["norm.num_batches_tracked"] += 7
    sources = [saved("first.pt", {"model": first}), job / "fsdp2-tp-dcp", job / "hsdp-ranks", saved_dcp("last", last)]
    trained = stepped(Net())[0].state_dict()
    assert_close(
        averaged(*sources, "--weights", "1,2,0.5,4")[0], mean_of([first, trained, trained, last], [1, 2, 0.5, 4])
    )
    unshard.average([sources[0], saved("tied.pt", last)], "mean.pt")
    mean = torch.load("mean.pt")
    assert mean["head.weight"].data_ptr() == mean["embed.weight"].data_ptr()


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("bfloat16", None), ("float16", None), ("bfloat16", "float16"), ("bfloat16", "float32"), ("float32", "bfloat16")],
)
def test_it_is_rounded_once(stored, wanted):
    """The values have so few bits that their sums are exact, which leaves one right answer."""
    draw = torch.Generator().manual_seed(0)
    states = [
        {"weight": torch.randint(-255, 256, (3, 70_001), generator=draw).to(getattr(torch, stored))} for _ in "abc"
    ]
    sources = [saved(f"{name}.pt", one) for name, one in zip("abc", states, strict=True)]
    unshard.average(sources, "mean.safetensors", weights=[1, 2, 5], dtype=wanted, memory="1MiB")
    assert_same_tensors(load_file("mean.safetensors"), mean_of(states, [1, 2, 5], wanted and getattr(torch, wanted)))


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 2), (torch.bfloat16, 2), (torch.bfloat16, 5)])
def test_any_values_give_the_bits_of_a_float64_mean(dtype, count):
    draw, largest = torch.Generator().manual_seed(0), torch.tensor([torch.finfo(dtype).max], dtype=dtype)
    states = [{"weight": torch.randn(99, 9, generator=draw).to(dtype), "far.weight": largest} for _ in range(count)]
    unshard.average([saved(f"{number}.pt", one) for number, one in enumerate(states)], "mean.pt")
    assert_same_tensors(torch.load("mean.pt"), mean_of(states))


def test_the_last_one_alone_is_a_copy():
    for step in (1, 2):
        saved(f"run/model_step{step}.pt", state(step))
    assert_same_tensors(averaged("run", "--last", 1)[0], state(2))


def test_frozen_values_masks_and_odd_dtypes():
    lowest = torch.finfo(torch.float32).min
    same = {"frozen": torch.randn(999), "mask": torch.tensor([-torch.inf, lowest, -0.0]).bfloat16()}

    def one(sign):
        far = torch.tensor([sign * lowest, torch.inf if sign > 0 else 1.0])
        odd = {"double": torch.tensor(1 + sign * 2**-40, dtype=torch.float64), "complex": torch.tensor([3j * sign])}
        return same | odd | {"far": far, "flag": torch.tensor(sign > 0), "a.weight": torch.ones(2)}

    unshard.average([saved(f"{name}.pt", one(sign)) for name, sign in zip("abc", (1, 1, -1), strict=True)], "mean.pt")
    want = mean_of([one(1), one(1), one(-1)]) | same | {"complex": torch.tensor([1j])}
    assert_same_tensors(torch.load("mean.pt"), want)


def test_the_last_of_a_run_go_by_saves_and_count_each_step_once():
    for step in (100, 200, 300, 150):  # a rollback
        unshard.save(f"run/step-{step}", Net(step), extra={"step": step})
    unshard.save("run/last", Net(150), extra={"step": 150})
    unshard.save("run/step-400", Net(400))
    next(Path("run/step-400").glob("*.json")).unlink()
    unshard.average("run", "run/earlier.safetensors", last=2)
    mean, said = averaged("run", "--last", 3, "--weights", "1,2,3")
    assert_close(mean, mean_of([Net(step).state_dict() for step in (200, 300, 150)], [1, 2, 3]))
    assert "Averaging 'step-200', 'step-300', 'last'" in said and "Skipping 'step-400'" in said
    refused("asks for 5 checkpoints, and run holds 4", "average", "run", "--last", 5, "-o", "more.pt")


def test_the_last_of_another_tools_run():
    for step in (9, 10, 11):
        saved(f"run/model_step{step}.pt", state(step))
    saved("run/last.pt", state(11))
    assert_close(averaged("run", "--last", 2)[0], mean_of([state(10), state(11)]))
    saved("run/ema_step11.pt", state(0))
    refused("several series", "average", "run", "--last", 2, "-o", "mixed.pt")


@pytest.mark.parametrize("folder_is_last", [False, True])
def test_a_servable_folder_from_two_layouts(folder_is_last):
    models = [tiny("Qwen3MoeForCausalLM", seed, tie_word_embeddings=True) for seed in range(3)]
    models[0].save_pretrained("base")
    Path("base/tokenizer_config.json").write_text("{}")
    sources = ["base", saved_dcp("trained", models[1].state_dict())]
    unshard.average(sources[:: -1 if folder_is_last else 1], "served", dtype="bfloat16")
    served, report = transformers.AutoModelForCausalLM.from_pretrained("served", output_loading_info=True)
    assert not any(report.values()) and Path("served/tokenizer_config.json").exists()
    assert json.loads(Path("served/config.json").read_text())["dtype"] == "bfloat16"
    assert_same_tensors(served.state_dict(), mean_of([one.state_dict() for one in models[:2]], dtype=torch.bfloat16))


def test_adapters_are_merged_before_they_are_averaged():
    from peft import LoraConfig, get_peft_model

    tiny("LlamaForCausalLM").save_pretrained("base")
    merged = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        config = LoraConfig(r=2, lora_alpha=seed, target_modules=["q_proj"], init_lora_weights=False)
        model = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
        model.save_pretrained(f"adapter{seed}")
        merged.append(model.merge_and_unload().state_dict())
    assert_close(averaged("adapter1", "adapter2", "--merge-lora", "--fill-from", "base")[0], mean_of(merged))
    refused("the mean of their factors", "average", "adapter1", "adapter2", "-o", "factors.safetensors")


def test_quantized_weights_are_averaged_only_as_values():
    def quantized(scale):
        return {"fc.weight": (torch.ones(4, 4) * scale).to(torch.float8_e4m3fn), "fc.weight_scale": torch.tensor(scale)}

    for name, scale, bias in (("a", 1.0, 1.0), ("b", 3.0, 1.0), ("c", 1.0, 2.0)):
        save_file(quantized(scale) | {"fc.bias": torch.full([4], bias)}, f"{name}.safetensors")
    refused("is quantized.*--dtype", "average", "a.safetensors", "b.safetensors", "-o", "mean.pt")
    assert averaged("a.safetensors", "b.safetensors", "--dtype", "bfloat16")[0]["fc.weight"].eq(5).all()
    frozen_base = averaged("a.safetensors", "c.safetensors")[0]
    assert_same_tensors(frozen_base, quantized(1.0) | {"fc.bias": torch.full([4], 1.5)})


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("Only a.pt has: 'layers.3", "a.pt short.pt"),
        (r"is float32 \[13, 10\] in a.pt and float32 \[14, 10\] in wide.pt", "a.pt wide.pt"),
        ("'scale' is float32 .* and int64", "a.pt counts.pt"),
        ("absent.pt does not exist", "absent.pt a.pt"),
        ("two or more", "a.pt"),
        ("give one folder", "a.pt a.pt --last 2"),
        ("whole number", ". --last 0"),
        ("has 3 numbers, for 2", "a.pt a.pt --weights 1,2,3"),
        *(("positive number", f"a.pt a.pt --weights 1,{weight}") for weight in ("0", "-1", "nan", "x")),
        ("is a source", "a.pt other.pt -o a.pt --overwrite"),
    ],
)
def test_refusals(message, arguments):
    states = {"a": state(), "other": state(1), "short": state(layers=3), "wide": state(hidden=14)}
    for name, one in (states | {"counts": state() | {"scale": torch.tensor(1)}}).items():
        saved(f"{name}.pt", one)
    refused(message, "average", "-o", "mean.pt", *arguments.split())


def large_weight(seed):
    """Eighths, so that sums are exact; and infinities in the first tile and the last."""
    weight = torch.randint(-800, 800, (1300, 1001), generator=torch.Generator().manual_seed(seed)) / 8
    weight[0, 1] = weight[-1, -2] = -torch.inf
    return weight


def save_in_four_ways():
    mesh = init_device_mesh("cpu", (3,))
    dcp.save({"weight": distribute_tensor(large_weight(0), mesh, [Shard(0)])}, checkpoint_id="rows")
    dcp.save({"weight": distribute_tensor(large_weight(1), mesh, [Shard(1)])}, checkpoint_id="columns")
    if dist.get_rank() == 0:
        torch.save({"weight": large_weight(2)}, "whole.pt")
        unshard.convert("whole.pt", "sharded", to="sharded")  # with a checksum for each 4 MiB
        save_file({"weight": large_weight(3).bfloat16()}, "narrow.safetensors")


def test_tensors_of_many_tiles():
    run_ranks(3, save_in_four_ways)
    stored = [large_weight(0), large_weight(1), large_weight(2), large_weight(2), large_weight(3).bfloat16()]
    weights = dict(zip(["rows", "columns", "whole.pt", "sharded", "narrow.safetensors"], stored, strict=True))
    for sources in (["narrow.safetensors", "rows", "sharded"], ["whole.pt", "columns", "rows"], list(weights)[2:]):
        for memory in ("64MiB", "4MiB"):
            got, _ = averaged(*sources, "--weights", "1,2,5", "--memory", memory)
            assert_same_tensors(got, mean_of([{"weight": weights[source]} for source in sources], [1, 2, 5]))

    flip_byte(next(Path("sharded").glob("*.safetensors")), 5_000_000)
    flip_byte(Path("rows/__1_0.distcp"), 500_000)
    for source in ("rows", "sharded"):
        with pytest.raises(unshard.DamageError, match=f"{source}.*CRC mismatch"):
            unshard.average(["whole.pt", source], "damaged.safetensors")
    assert not Path("damaged.safetensors").exists()

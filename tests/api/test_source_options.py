"""The options that say how to read a source."""

import pytest
import torch
from torch import nn

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import converted, not_converted, prefixed, refused, saved, stages, state, succeeds
from tests.support.models import Net


@pytest.fixture
def like():
    return ["--like", saved("like.pt", state(9))]


def save_ranks(parts, name="rank{}.pt"):
    return [saved(f"run/{name.format(rank)}", part) for rank, part in enumerate(parts)]


def test_include_exclude_and_rename():
    source = saved("model.pt", prefixed("module.", state()))
    options = ["--include", "layers.1.*", "--include", "head.*", "--exclude", "*.bias", "--rename", r"s\.(\d)=_\1"]
    names = {"layer_1.fc.weight": "layers.1.fc.weight", "layer_1.proj.weight": "layers.1.proj.weight"}
    wanted = {new: state()[old] for new, old in {**names, "head.weight": "head.weight"}.items()}
    assert_same_tensors(converted(source, *options), wanted)
    assert_same_tensors(converted(source, "--keep-names"), prefixed("module.", state()))
    for option in ("--exclude", "--rename", "--keep-dtype"):
        converted(source, option, "typo=", notice=f"{option} 'typo=?' matches no name")


@pytest.mark.parametrize(
    "options, message",
    [
        (["--include", "typo"], "matches no name"),
        (["--exclude", "*"], "leaves no tensor"),
        (["--rename", "(=x"], "cannot use"),
        (["--rename", "x"], "REGEX=TO"),
        (["--rename", "^head=embed"], "collide"),
        (["--dtype", "int8"], "floating-point"),
        (["--dtype", "float17"], "not supported"),
        (["--replicas", "a=best"], "first, last or mean"),
        (["--fused", "a=1,x"], "sizes of the parts"),
        (["--memory", "lots"], "size such as"),
        (["--memory", "1kB"], "at least"),
        (["--memory", "1MB"], "at least 1MiB, and is 1,000,000 bytes"),
        (["--max-shard-size", "0"], "size such as"),
        (["--part", "optimizer"], "no optimizer state"),
        (["--to", "onnx"], "--to"),
        (["--like", "typo"], "--like.*does not exist"),
        (["--fill-from", "typo"], "--fill-from.*does not exist"),
        (["--trim-padding"], "--like"),
        (["--merge-lora"], "no lora_A"),
        (["--unheard-of"], "--unheard-of"),
    ],
)
def test_bad_options(options, message):
    not_converted(message, saved("model.pt", state()), *options)


def test_a_glob_never_makes_a_stage_the_destination():
    refused("-o", "convert", *save_ranks(stages(4)), "--overwrite")
    refused("rank1.pt exists", "convert", "run/rank0.pt", "run/rank1.pt")


def test_python_callers_see_keyword_arguments():
    with pytest.raises(unshard.UsageError, match="overwrite=True"):
        unshard.convert(saved("a.pt", state()), saved("b.pt", state()))
    with pytest.raises(TypeError, match="dtpye"):
        unshard.open("a.pt", dtpye="float16")


@pytest.mark.parametrize("prefix", ["model.", "module.model.", "model.module.", "a.b.c."])
def test_like_settles_a_prefix(like, prefix):
    source = saved("model.pt", prefixed(prefix, state()) | {"criterion.weight": torch.ones(2)})
    not_converted("reference lacks 1 tensor.*criterion.*--exclude", source, *like)
    assert_same_tensors(converted(source, *like, "--exclude", "criterion.*"), state())


def test_like_adds_a_prefix():
    like = saved("like.pt", prefixed("model.", state(9)))
    assert_same_tensors(converted(saved("model.pt", state()), "--like", like), prefixed("model.", state()))


def test_like_does_not_choose_between_two_models(like):
    source = saved("model.pt", prefixed("student.", state(1)) | prefixed("teacher.", state(2)))
    not_converted("student.*teacher", source, *like)
    assert_same_tensors(converted(source, *like, "--exclude", "teacher.*"), state(1))


def test_like_does_not_take_a_name_from_outside_the_prefix(like):
    inner = {name: tensor for name, tensor in state().items() if name != "head.weight"}
    source = saved("model.pt", prefixed("model.", inner) | {"head.weight": state(1)["head.weight"]})
    not_converted("lacks 1 tensor.*head.weight", source, *like)


def test_like_settles_an_inner_wrapper(like):
    model = Net(tied=False)
    model.layers["2"], model.head = nn.DataParallel(model.layers["2"]), nn.DataParallel(model.head)
    assert "head.module.weight" in converted(saved("model.pt", model.state_dict()))
    assert_same_tensors(converted("model.pt", *like), state())


def test_like_insists_on_names_and_shapes(like):
    not_converted("lacks 6 tensors.*layers.2", saved("short.pt", state(layers=2)), *like)
    not_converted(r"shape of 'layers.0.fc.weight'.*\[5, 10\]", saved("thin.pt", state(hidden=5)), *like)


def test_like_supplies_the_second_name_of_a_tie():
    once = {name: tensor for name, tensor in Net().state_dict().items() if name != "head.weight"}
    assert_same_tensors(converted(saved("model.pt", once), "--like", saved("like.pt", Net(9))), Net().state_dict())


def test_renumbered_stages_follow_their_numbers_not_their_ranks():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)) for _ in range(4)))
    for stage, block in enumerate(model):
        saved(f"run/rank{stage % 2}_stage{stage}.pt", nn.Sequential(block).state_dict())
    not_converted("--like", "run")
    assert_same_tensors(converted("run", "--like", saved("like.pt", model), notice="renumbered"), model.state_dict())


def test_hand_split_tensors():
    whole = {"up.weight": torch.randn(7, 4), "down.weight": torch.randn(4, 7), "norm.weight": torch.randn(4)}
    dims = {"up.weight": 0, "down.weight": 1}
    save_ranks({n: t.chunk(3, dims[n])[rank] if n in dims else t for n, t in whole.items()} for rank in range(3))
    not_converted("--like", "run")
    assert_same_tensors(converted("run", "--like", saved("like.pt", whole)), whole)


def test_fused_tensors():
    parts = torch.randn(12, 3).split([8, 2, 2])
    save_ranks({"attn.qkv.weight": torch.cat([part.chunk(2)[rank] for part in parts])} for rank in range(2))
    whole = {"attn.qkv.weight": torch.cat(parts)}
    like = ["--like", saved("like.pt", whole)]
    not_converted("--fused", "run", *like)
    not_converted("add up to 10", "run", *like, "--fused", "*.qkv.*=6,2,2")
    assert_same_tensors(converted("run", *like, "--fused", "*.qkv.*=8,2,2"), whole)


@pytest.mark.parametrize("choice, value", [("first", 1.0), ("last", 6.0), ("mean", 3.0)])
def test_replicas_that_differ(choice, value):
    save_ranks({"a.weight": torch.ones(2), "b.weight": torch.full([2], own)} for own in (1.0, 2.0, 6.0))
    not_converted("'b.weight' in rank0.pt and rank1.pt differ by 50% of their size and up to 1. Pass --like", "run")
    not_converted("'b.weight'.*differ", "run", "--replicas", f"a.*={choice}")
    assert converted("run", "--replicas", f"b.*={choice}")["b.weight"].tolist() == [value, value]


def test_batch_norm_statistics_come_from_the_lowest_rank():
    save_ranks(state() | {"norm.running_mean": torch.full([10], float(rank))} for rank in range(2))
    assert_same_tensors(converted("run", notice="lowest rank"), state())


FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]


def awkward_values():
    """Every value of the narrow types; for the wide ones, the midpoints between those and their neighbours."""
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = {name: halves.view(getattr(torch, name)).clone() for name in ("float16", "bfloat16")}
    values |= {name: torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)) for name in FLOATS[4:]}
    steps = torch.cat([(tensor[1:].double() + tensor[:-1].double()) / 2 for tensor in values.values()])
    for name in ("float32", "float64"):
        middle = steps.to(getattr(torch, name))
        values[name] = torch.cat([middle, middle.nextafter(middle * 2), middle.nextafter(middle * 0)])
    return prefixed("from.", values)


@pytest.mark.parametrize("dtype", [*FLOATS, "float8_e5m2fnuz"])
def test_casts_round_as_torch_does(dtype):
    limit = torch.finfo(getattr(torch, dtype)).max
    values = {
        name: tensor.double().where(~tensor.double().isfinite() | (tensor.double().abs() <= limit), 0).to(tensor.dtype)
        for name, tensor in awkward_values().items()
    }
    succeeds("convert", saved("values.pt", values), "cast.pt", "--dtype", dtype, "--no-sync")
    for name, got in torch.load("cast.pt").items():
        want = values[name].to(getattr(torch, dtype))
        assert got.dtype == want.dtype
        numbers = ~want.double().isnan()
        assert torch.equal(~got.double().isnan(), numbers), name
        assert_same_tensors({name: got.double()[numbers]}, {name: want.double()[numbers]})


def test_the_fast_way_to_bfloat16_rounds_as_torch_does():
    kept = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    dropped = torch.tensor([0, 1, 0x7FFE, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = (kept + dropped).view(torch.float32)
    values = values.where(~values.isnan(), 0)  # a block with NaN goes the slow way
    values = values.where(values.isinf() | values.bfloat16().isfinite(), 0)
    got = converted(saved("values.pt", {"a.weight": values}), "--dtype", "bfloat16")
    assert torch.equal(got["a.weight"].view(torch.int16), values.bfloat16().view(torch.int16))


def test_a_cast_spares_integers_and_what_is_kept():
    got = converted(saved("model.pt", Net()), "--dtype", "bf16", "--keep-dtype", "head.*")
    kept = ("head.weight", "embed.weight", "norm.num_batches_tracked")
    assert_same_tensors(got, {n: t if n in kept else t.bfloat16() for n, t in Net().state_dict().items()})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz"])
def test_a_value_is_refused_once_it_no_longer_rounds_to_the_largest(dtype):
    kind = getattr(torch, dtype)
    largest = torch.tensor([torch.finfo(kind).max], dtype=torch.float64)
    before = (largest.to(kind).view(torch.uint8 if kind.itemsize == 1 else torch.int16) - 1).view(kind).double()
    edge = (largest + (largest - before) / 2).float()
    got = converted(saved("fits.pt", {"a.weight": edge.nextafter(edge * 0)}), "--dtype", dtype)
    assert got["a.weight"].double() == largest
    not_converted("too large", saved("large.pt", {"a.weight": -edge}), "--dtype", dtype)


def test_fill_from():
    base = saved("base.pt", Net(1).state_dict())
    trained = {name: Net(2).state_dict()[name] for name in ("gate.weight", "embed.weight")}
    wanted = Net(1).state_dict() | trained | {"head.weight": trained["embed.weight"]}
    assert_same_tensors(converted(saved("trained.pt", trained), "--fill-from", base, notice="Taken from"), wanted)
    assert converted("trained.pt", "--fill-from", base, "--include", "gate.*").keys() == {"gate.weight"}
    not_converted("no layer in common", saved("lightning.pt", prefixed("model.", trained)), "--fill-from", base)
    assert_same_tensors(converted("lightning.pt", "--fill-from", base, "--like", base), wanted)


def test_fill_from_does_not_hide_a_missing_stage():
    save_ranks(stages(4), "stage{}.pt")[1].unlink()
    base = saved("base.pt", state(1))
    not_converted("lacks stage 1", "run", "--fill-from", base)
    not_converted("lacks stage 1", "run", "--fill-from", base, "--like", base)


def test_trim_padding(like):
    model = Net(tied=False)
    model.embed, model.head = nn.Embedding(32, 10), nn.Linear(10, 32, bias=False)
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.arange(20)).sum().backward()
    optimizer.step()
    source = saved("padded.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    not_converted("--trim-padding", source, *like)
    wanted = {name: t[:23] if t.shape[:1] == (32,) else t for name, t in model.state_dict().items()}
    assert_same_tensors(converted(source, *like, "--trim-padding", notice="Cut to 23 rows"), wanted)
    moments = converted(source, *like, "--trim-padding", "--part", "optimizer")
    assert torch.equal(moments["head.weight.exp_avg"], optimizer.state[model.head.weight]["exp_avg"][:23])
    not_converted("shape of", saved("wide.pt", state(hidden=16)), *like, "--trim-padding")


def test_trim_padding_of_hand_split_tensors():
    padded = torch.randn(16, 3)
    save_ranks({"embed.weight": shard} for shard in padded.chunk(2))
    wanted = {"embed.weight": padded[:13]}
    assert_same_tensors(converted("run", "--like", saved("like.pt", wanted), "--trim-padding"), wanted)

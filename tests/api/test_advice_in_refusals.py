"""Following a refusal's advice on files gives the trained model or another refusal, and never a third thing.

Each option and each folder that a message names is tried, to any depth, whatever conditions the message sets on it.
Only where it asks for a fact about the job does a case say, in `false`, which of its offers a user would not take.
"""

import json
import re
from ast import literal_eval
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load

from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.files import prefixed, saved, saved_dcp, stages, state
from tests.support.models import Net

OPTION = re.compile(r"""(?<![\w`-])(--[a-z-]+)(?: ('[^']*'))?""")
ORDER = re.compile(r"(?i)\b(?:pass|use|with|add|choose|give) (--[a-z-]+)")
FOLDER = re.compile(r"(?i)give (?:its|the) folder, (\S+)\.(?: |$)")
SWITCHES = ("--trim-padding", "--merge-lora", "--keep-names")
REPEATED = ("--replicas", "--fused", "--rename", "--exclude")


class Case(NamedTuple):
    source: str
    wanted: dict | None  # None where the files do not hold the model, so that all advice must end in a refusal
    plain: dict | None = None  # the model in --like, if that has other shapes than `wanted`
    options: tuple = ()
    answers: tuple = ()  # the values of options that come without one
    false: str = "$^"


def follow(source, options, answers, false):
    """Returns the results at the ends of all advice."""
    words = [word for option in options for word in option if word is not None]
    outcome = command("convert", source, "out.safetensors", "--no-sync", "--overwrite", *words)
    said, passed = outcome.err, {name for name, _ in options}
    assert outcome.code in (0, 2) and "bug in unshard" not in said, said
    assert not (set(ORDER.findall(said)) - set(REPEATED)) & passed, f"{said} after {words}"
    if outcome.code == 0:
        return [(load(Path("out.safetensors").read_bytes()), words, said)]
    assert "copies" not in said or " differ " not in said or "% of their size" in said, said
    results = []
    for folder in set(FOLDER.findall(said)) - {source}:
        results += follow(folder, options, answers, false)
    for name, text in dict.fromkeys(OPTION.findall(said)):
        value = literal_eval(text) if text else answers.get(name)
        assert name not in REPEATED or not text or (name, value) not in options, f"{said} after {words}"
        is_new = (name, value) not in options and (name in REPEATED or name not in passed)
        if is_new and (value or name in SWITCHES) and not re.search(false, f"{name} {value}"):
            results += follow(source, (*options, (name, value)), answers, false)
    return results


def numbered(pattern, parts):
    for number, part in enumerate(parts):
        saved(pattern.format(number), part)
    return pattern.partition("/")[0]


def counted_from_zero(stage):
    return {name.replace("s.2.", "s.0.").replace("s.3.", "s.1."): tensor for name, tensor in stage.items()}


def cut_by_hand(weights, dims):
    return [{n: t.chunk(2, dims[n])[rank].clone() if n in dims else t for n, t in weights.items()} for rank in (0, 1)]


def with_rows(rows):
    weights = state()
    return weights | {n: torch.cat([weights[n], torch.randn(rows - 23, 10)]) for n in ("embed.weight", "head.weight")}


def renumbered_stages():
    return Case(numbered("ckpt/stage{}.pt", map(counted_from_zero, stages(2))), state())


def renumbered_stages_without_the_last():
    return Case(numbered("ckpt/stage{}.pt", map(counted_from_zero, stages(4)[:3])), None, state(), (("--like", None),))


def one_stage_instead_of_its_folder():
    numbered("ckpt/stage{}.pt", stages(2))
    return Case("ckpt/stage0.pt", state())


def one_slice_instead_of_its_folder():
    numbered("ckpt/tp{}.pt", cut_by_hand(state(), {"layers.0.proj.weight": 0}))
    return Case("ckpt/tp1.pt", state())


def a_missing_stage():
    numbered("ckpt/stage{}.pt", stages(4))
    Path("ckpt/stage2.pt").unlink()
    return Case("ckpt", None, state())


def a_missing_stage_and_a_base():
    return a_missing_stage()._replace(options=(("--fill-from", None),))


def a_missing_rank_of_a_counted_job():
    numbered("ckpt/rank{}-of-2.pt", cut_by_hand(state(), {"layers.0.proj.weight": 0})[:1])
    return Case("ckpt", None, state())


def experts(seed=0):
    torch.manual_seed(seed)
    return {"router.weight": torch.randn(4, 3), **{f"experts.{n}.weight": torch.randn(3, 3) for n in range(4)}}


def experts_that_count_from_zero():
    weights = experts()
    own = [{f"experts.{n}.weight": weights[f"experts.{2 * rank + n}.weight"] for n in (0, 1)} for rank in (0, 1)]
    return Case(
        numbered("ckpt/rank{}.pt", [{"router.weight": weights["router.weight"], **one} for one in own]), weights
    )


def the_experts_of_one_rank():
    saved("ckpt.pt", {name: tensor for name, tensor in experts().items() if not re.search("[23]", name)})
    return Case("ckpt.pt", None, experts(), (("--like", None),))


def slices_of_a_norm():
    """They are all near one, and still are not copies."""
    weights = {"norm.weight": 1 + torch.randn(16) / 1000}
    return Case(numbered("ckpt/rank{}.pt", cut_by_hand(weights, {"norm.weight": 0})), weights)


def slices_of_unequal_length():
    return Case(numbered("ckpt/rank{}.pt", cut_by_hand(state(), {"embed.weight": 0, "layers.1.fc.bias": 0})), state())


def ranks_of_two_runs():
    return Case(numbered("ckpt/rank{}.pt", [state(0), state(1)]), None, state())


def replicas_that_differ_by_rounding():
    weights = state()
    other = weights | {"head.weight": weights["head.weight"].nextafter(torch.tensor(9.0))}
    return Case(numbered("ckpt/rank{}.pt", [weights, other]), weights)


def gated_mlp(name, interleaved):
    gate, up, down = torch.randn(6, 4), torch.randn(6, 4), torch.randn(4, 6)
    weights = {f"mlp.{name}.weight": torch.cat([gate, up]), "mlp.down.weight": down}
    ranks = cut_by_hand(weights, {f"mlp.{name}.weight": 0, "mlp.down.weight": 1})
    for rank, own in enumerate(ranks if interleaved else ()):
        own[f"mlp.{name}.weight"] = torch.cat([gate.chunk(2)[rank], up.chunk(2)[rank]])
    return Case(numbered("ckpt/tp{}.pt", ranks), weights, false="=12$" if interleaved else "=6,6$")


def a_gated_mlp_cut_part_by_part():
    return gated_mlp("mix", interleaved=True)


def a_gated_mlp_cut_as_one():
    return gated_mlp("mix", interleaved=False)


def a_padded_vocabulary():
    return Case(str(saved("ckpt.pt", with_rows(32))), state(), options=(("--like", None),))


def added_tokens():
    return Case(str(saved("ckpt.pt", with_rows(26))), None, state(), (("--like", None),))


def added_tokens_within_the_padding():
    saved("ckpt/model.pt", with_rows(32))
    Path("ckpt/added_tokens.json").write_text(json.dumps({"<tool>": 23}))
    return Case("ckpt", None, state(), (("--like", None),))


def a_tie_that_drifted():
    saved("ckpt.pt", state())
    return Case("ckpt.pt", None, Net().state_dict(), (("--like", None),))


def entries_that_are_parts():
    parts = {"encoder": state(0), "resampler": state(1)}
    return Case(str(saved("ckpt.pt", parts)), prefixed("encoder.", state(0)) | prefixed("resampler.", state(1)))


def entries_that_are_models():
    saved_dcp("ckpt", {"generator": state(0), "critic": state(1)})
    return Case("ckpt", state(0), answers=(("--key", "generator"),), false=r"--key \.")


def files_that_are_models():
    saved("ckpt/generator.pt", state(0))
    saved("ckpt/critic.pt", state(1))
    return Case("ckpt", state(0), answers=(("--key", "generator"),))


def files_that_are_models_and_a_key_of_neither():
    return files_that_are_models()._replace(wanted=None, plain=state(), options=(("--key", "ema"),))


def one_file_of_a_format():
    saved_dcp("ckpt", state())
    return Case("ckpt/__0_0.distcp", state())


def a_renamed_layer():
    saved("ckpt.pt", {name.replace("gate.", "door."): tensor for name, tensor in state().items()})
    return Case("ckpt.pt", state(), options=(("--like", None),), answers=(("--rename", "door=gate"),))


def placeholders():
    weights = {name: torch.empty(0) if tensor.numel() > 129 else tensor for name, tensor in state().items()}
    return Case(str(saved("ckpt.pt", weights)), None, state())


def an_adapter_without_its_base():
    base, a, b = state(5), torch.ones(2, 10), torch.ones(13, 2)
    stem = "base_model.model.layers.1.fc"
    saved("ckpt/adapter_model.bin", {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b})
    Path("ckpt/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    merged = base | {"layers.1.fc.weight": base["layers.1.fc.weight"] + 2 * b @ a}
    return Case("ckpt", merged, options=(("--like", None),))


CASES = (
    *(renumbered_stages, renumbered_stages_without_the_last, one_stage_instead_of_its_folder),
    *(one_slice_instead_of_its_folder, a_missing_stage, a_missing_stage_and_a_base, a_missing_rank_of_a_counted_job),
    *(experts_that_count_from_zero, the_experts_of_one_rank, slices_of_a_norm, slices_of_unequal_length),
    *(ranks_of_two_runs, replicas_that_differ_by_rounding, a_gated_mlp_cut_part_by_part, a_gated_mlp_cut_as_one),
    *(a_padded_vocabulary, added_tokens, added_tokens_within_the_padding, a_tie_that_drifted, entries_that_are_parts),
    *(entries_that_are_models, files_that_are_models, files_that_are_models_and_a_key_of_neither),
    *(one_file_of_a_format, a_renamed_layer, placeholders, an_adapter_without_its_base),
)


@pytest.mark.parametrize("write", CASES)
def test_advice_leads_to_the_trained_model_or_to_a_refusal(write):
    case = write()
    plain = case.plain or case.wanted
    saved("plain.pt", plain)
    saved("base.pt", state(5) if plain.keys() == state().keys() else {n: t + 1 for n, t in plain.items()})
    answers = {"--like": "plain.pt", "--fill-from": "base.pt", "--exclude": "head.*", **dict(case.answers)}
    options = tuple((name, value or answers[name]) for name, value in case.options)
    results = follow(case.source, options, answers, case.false)
    assert bool(results) == (case.wanted is not None), [(words, said) for _, words, said in results]
    for result, words, _ in results:
        assert len(words) > 2 * len(options) or not Path(case.source).is_dir(), "It was never refused."
        assert_same_tensors(result, case.wanted)

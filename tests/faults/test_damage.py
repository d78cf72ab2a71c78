"""A flipped bit, a cut or a missing file gives the exact model or a refusal, wherever the format can tell."""

import pytest
from torch import nn

import unshard
from tests.support.damage import sweep, totals, wrong_results

CHECKSUMMED = ["zip.pt", "module.pt", "own.pt", "dcp", "per-rank", "stages", "unshard", "hf"]
WITHOUT_CHECKSUMS = ["legacy.pt", "plain.safetensors", "sharded-safetensors"]
# These files do not say how many of them there are, so only a reference shows that the last is missing.
UNCOUNTED = {"stages": "zip.pt", "sharded-safetensors": "dcp"}


def swept(samples, name, scratch, record_property, **options):
    if name == "stages":
        options["like"] = samples / UNCOUNTED[name]
    elif name in UNCOUNTED:
        options |= {"like": samples / UNCOUNTED[name], "exclude": "nothing"}
    counts = sweep(samples / name, scratch, **options)
    record_property("damage", totals(counts))
    assert any(outcome == "refused" for *_, outcome in counts)
    return counts


@pytest.mark.parametrize("name", CHECKSUMMED)
def test_formats_with_checksums_are_exact_or_refused(samples, tmp_path, name, record_property):
    part = "all" if name in ("unshard", "own.pt") else "model"
    assert not wrong_results(swept(samples, name, tmp_path, record_property, flips=100, part=part))
    result = unshard.verify(samples / name)
    assert result.ok and not result.unchecked
    assert any(".metadata has no checksum" in notice for notice in result.notices) == (name == "dcp")


@pytest.mark.parametrize("name", WITHOUT_CHECKSUMS)
def test_the_others_miss_only_flipped_bits_and_verify_says_so(samples, tmp_path, name, record_property):
    assert {damage for _, damage in wrong_results(swept(samples, name, tmp_path, record_property))} == {"flipped"}
    assert unshard.verify(samples / name).unchecked


def test_verify_sees_a_flipped_bit_anywhere_in_a_sharded_folder(tmp_path):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    unshard.save(tmp_path, net)
    (file,) = tmp_path.glob("*.safetensors")
    sound = file.read_bytes()
    for at in range(0, len(sound), 3):  # the header and the tied weight's copy too, which only torch reads
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        assert not unshard.verify(tmp_path), at

"""What the command makes of a framework's checkpoint, and damaged copies of one."""

import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from tests.support.command import command


def converted(source, *options):
    with tempfile.TemporaryDirectory() as scratch:
        outcome = command("convert", source, Path(scratch, "out.safetensors"), *options)
        assert outcome.code == 0, outcome.err
        return {name: tensor.clone() for name, tensor in load_file(Path(scratch, "out.safetensors")).items()}


def refusal(source, *options):
    """The message, on one line."""
    with tempfile.TemporaryDirectory() as scratch:
        outcome = command("convert", source, Path(scratch, "out.safetensors"), *options)
        assert outcome.code == 2, outcome.err
        assert not list(Path(scratch).iterdir())
        return " ".join(outcome.err.split())


def copied(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / "copy"))


def cut_short(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def flat_state(state):
    """An optimizer's `{parameter: {kind: tensor}}`, under the names that the command gives."""
    return {f"{key}.{kind}": value for key, own in state.items() for kind, value in own.items()}

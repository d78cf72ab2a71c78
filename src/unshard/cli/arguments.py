"""The commands' options and help. They use argparse, since a richer parser would double the start-up time."""

import argparse
from typing import Any, NoReturn

from unshard.errors import UnshardError
from unshard.version import __version__

_PARTS = ("model", "optimizer", "all")
# Those that work in every command: each one's metavar, or None for a switch; whether it repeats; and its help.
_READING = {
    "key": ("PATH", False, "which entry is the model, where there are several: ema, app.model"),
    "like": ("REFERENCE", False, "the plain model; settles prefixes, renumbered stages and hand-split tensors"),
    "fused": ("GLOB=SIZES", True, "the parts of a fused tensor: '*.qkv.*=4096,1024,1024'"),
    "replicas": ("GLOB=CHOICE", True, "where copies of a tensor differ, take the first, last or mean"),
    "dtype": ("TYPE", False, "cast floating-point weights, as to bfloat16"),
    "keep_dtype": ("GLOB", True, "weights that are not cast"),
    "include": ("GLOB", True, "keep only these names"),
    "exclude": ("GLOB", True, "leave these names out"),
    "rename": ("REGEX=TO", True, r"change names: '^model\.='"),
    "keep_names": (None, False, "strip no wrapper names"),
    "merge_lora": (None, False, "fold in PEFT's LoRA adapters, by the adapter_config.json beside the source"),
    "fill_from": ("BASE", False, "a checkpoint that supplies the weights that the source left out"),
    "trim_padding": (None, False, "cut padded vocabulary rows to the reference's shapes"),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, usage: str, description: str, *examples: str) -> None:
        super().__init__(
            usage=usage,
            description=description,
            epilog="\n  unshard ".join(("For example:", *examples)),
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=28),
            allow_abbrev=False,  # an abbreviation would stop working when an option is added
        )

    def error(self, message: str) -> NoReturn:
        raise UnshardError(f"{message[0].upper()}{message[1:]}. See `unshard --help`.")

    def switch(self, flag: str, help: str) -> None:
        self.add_argument(flag, action="store_true", help=help)

    def takes_memory(self) -> None:
        self.add_argument("--memory", metavar="SIZE", help="memory for buffers, such as 256MB")


def _convert() -> _Parser:
    parser = _Parser(
        "unshard convert SOURCE DEST [OPTIONS]\n       unshard convert SOURCE... -o DEST [OPTIONS]",
        "Write the plain model, from a file, a folder or a URL.",
        "convert run/step-1000 model.safetensors",
        "convert stage_*.pt -o model.pt --like initial.safetensors",
        "convert run/ served/ --like base-model/ --dtype bfloat16",
        "convert adapter/ merged/ --merge-lora --fill-from base-model/",
        "convert run/step-1000 resume.pt --part all",
    )
    parser.add_argument("-o", "--output", metavar="DEST", help="the destination, where there are several sources")
    parser.add_argument(
        "--to",
        metavar="FORMAT",
        help="safetensors, torch, hf, dcp or sharded; by default from DEST's ending, and otherwise an hf folder",
    )
    parser.add_argument("--part", choices=_PARTS, default="model", help="what to write; by default the model")
    parser.add_argument("--max-shard-size", metavar="SIZE", help="the largest file in a folder, such as 5GB")
    parser.takes_memory()
    parser.switch("--overwrite", "replace an earlier output")
    parser.switch("--dry-run", "check and plan, but write nothing")
    parser.switch("--no-sync", "do not wait for the disk")
    return parser


def _inspect() -> _Parser:
    parser = _Parser(
        "unshard inspect SOURCE... [OPTIONS]",
        "Show what a checkpoint holds, from its metadata alone.",
        "inspect run/step-1000",
        "inspect last.ckpt --json",
    )
    parser.switch("--json", "print JSON")
    return parser


def _verify() -> _Parser:
    parser = _Parser(
        "unshard verify SOURCE... [OPTIONS]",
        "Check coverage, checksums, replicas, NaN and Inf. Exit 1 on damage.",
        "verify run/step-1000",
    )
    parser.takes_memory()
    return parser


def _diff() -> _Parser:
    parser = _Parser(
        "unshard diff A B [OPTIONS]",
        "Compare checkpoints of any formats and world sizes. Exit 1 if they differ.",
        "diff run/step-1000 model.safetensors",
        "diff model.pt model-bf16.safetensors --rtol 0.01",
    )
    parser.add_argument("--atol", type=float, metavar="X", help="absolute tolerance; without any, bits must be equal")
    parser.add_argument("--rtol", type=float, metavar="X", help="tolerance relative to B")
    parser.add_argument("--part", choices=_PARTS, default="model", help="what to compare; by default the model")
    parser.takes_memory()
    parser.switch("--json", "print JSON")
    return parser


_COMMANDS = {"convert": _convert, "inspect": _inspect, "verify": _verify, "diff": _diff}


def parse(words: list[str]) -> tuple[str, dict[str, Any]]:
    """The command and its options. After printing help or the version, this raises `SystemExit`."""
    if not words or words[0] not in _COMMANDS:
        summaries = "".join(f"\n  {name:<9}{make().description}" for name, make in _COMMANDS.items())
        top = _Parser(
            "unshard COMMAND ...",
            f"Get the plain PyTorch model back from any checkpoint.\n\ncommands:{summaries}",
            "inspect run/step-1000",
            "convert run/step-1000 model.safetensors",
            "convert --help",
        )
        top.add_argument("--version", action="version", version=__version__)
        top.parse_known_args(words[:1] or ["--help"])
        top.error(f"{words[0]!r} is not a command; those are {', '.join(_COMMANDS)}")
    parser = _COMMANDS[words[0]]()
    parser.add_argument("paths", nargs="+", metavar="SOURCE", help=argparse.SUPPRESS)
    group = parser.add_argument_group("how to read a source")
    for name, (metavar, repeats, help) in _READING.items():
        kind: Any = (
            {"action": "append" if repeats else "store", "metavar": metavar} if metavar else {"action": "store_true"}
        )
        group.add_argument(f"--{name.replace('_', '-')}", help=help, **kind)
    return words[0], vars(parser.parse_intermixed_args(words[1:]))

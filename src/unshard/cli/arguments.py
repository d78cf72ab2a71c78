"""The commands and their help. They use argparse, since a richer parser would double the start-up time."""

import argparse
from functools import partial
from typing import Any, NamedTuple, NoReturn

from unshard.errors import UsageError
from unshard.formats.registry import writable_formats
from unshard.options import (
    AverageOptions,
    ConvertOptions,
    DiffOptions,
    Option,
    ReadOptions,
    StorageOptions,
    VerifyOptions,
    command_flag,
    declared,
)
from unshard.version import __version__


class _Command(NamedTuple):
    usages: list[str]
    description: str
    examples: list[str]
    options: type
    prints_json: bool = False


_COMMANDS = {
    "convert": _Command(
        ["convert SOURCE DEST [OPTIONS]", "convert SOURCE... -o DEST [OPTIONS]"],
        "Write the plain model, from a file, a folder or a URL.",
        [
            "convert run/step-1000 model.safetensors",
            "convert stage_*.pt -o model.pt --like initial.safetensors",
            "convert run/ served/ --like base-model/ --dtype bfloat16",
            "convert adapter/ merged/ --merge-lora --fill-from base-model/",
            "convert run/step-1000 resume.pt --part all",
        ],
        ConvertOptions,
    ),
    "average": _Command(
        ["average SOURCE... -o DEST [OPTIONS]", "average RUN --last K -o DEST [OPTIONS]"],
        "Write the mean of several checkpoints of one model.",
        [
            "average run/step-800 run/step-900 -o mean.safetensors --weights 1,2",
            "average run/ --last 5 -o served/ --config base-model/ --dtype bfloat16",
        ],
        AverageOptions,
    ),
    "inspect": _Command(
        ["inspect SOURCE... [OPTIONS]"],
        "Show what a checkpoint holds, from its metadata alone.",
        ["inspect run/step-1000", "inspect last.ckpt --json"],
        ReadOptions,
        prints_json=True,
    ),
    "list": _Command(
        ["list RUN [--json]"],
        "Show the checkpoints in any tool's run folder, oldest first.",
        ["list run/", "list s3://runs/llama --json"],
        StorageOptions,
        prints_json=True,
    ),
    "verify": _Command(
        ["verify SOURCE... [OPTIONS]", "verify RUN --all [OPTIONS]"],
        "Check coverage, checksums, replicas, NaN and Inf. Exit 1 on damage.",
        ["verify run/step-1000", "verify run/ --all --json"],
        VerifyOptions,
        prints_json=True,
    ),
    "diff": _Command(
        ["diff A B [OPTIONS]"],
        "Compare checkpoints of any formats and world sizes. Exit 1 if they differ.",
        ["diff run/step-1000 model.safetensors", "diff model.pt model-bf16.safetensors --rtol 0.01"],
        DiffOptions,
        prints_json=True,
    ),
}


_Help = partial(argparse.RawDescriptionHelpFormatter, max_help_position=28)


class _Parser(argparse.ArgumentParser):
    def __init__(self, usages: list[str], description: str, examples: list[str]) -> None:
        super().__init__(
            usage="\n       ".join(f"unshard {usage}" for usage in usages),
            description=description,
            epilog="\n  unshard ".join(("For example:", *examples)),
            formatter_class=partial(_Help, width=80),  # only help needs the terminal's, which is slow to ask for
            allow_abbrev=False,  # an abbreviation would stop working when an option is added
        )

    def format_help(self) -> str:
        self.formatter_class = _Help
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See `unshard --help`.")


def parse(words: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns the command and the options that were given. After the help or the version, it raises `SystemExit`."""
    if not words or words[0] not in _COMMANDS:
        _parse_without_command(words)
    command = _COMMANDS[words[0]]
    parser = _Parser(command.usages, command.description, command.examples)
    parser.add_argument("paths", nargs="+", metavar="SOURCE", help=argparse.SUPPRESS)
    if any("-o DEST" in usage for usage in command.usages):
        parser.add_argument("-o", "--output", metavar="DEST", help="the destination")
    if command.prints_json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    reading = parser.add_argument_group("how to read a source")
    for name, option in declared(command.options).items():
        if option.metavar or option.is_switch:
            group = reading if name in ReadOptions.__annotations__ else parser
            group.add_argument(command_flag(name), dest=name, default=argparse.SUPPRESS, **_as_argument(option))
    return words[0], vars(parser.parse_intermixed_args(words[1:]))


def _parse_without_command(words: list[str]) -> NoReturn:
    """Prints the general help or the version and exits, or refuses an unknown command."""
    summaries = "".join(f"\n  {name:<9}{command.description}" for name, command in _COMMANDS.items())
    parser = _Parser(
        ["COMMAND ..."],
        f"Get the plain PyTorch model back from any checkpoint.\n\ncommands:{summaries}",
        ["inspect run/step-1000", "convert run/step-1000 model.safetensors", "convert --help"],
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.parse_known_args(words[:1] or ["--help"])
    parser.error(f"{words[0]!r} is not a command; those are {', '.join(_COMMANDS)}")


def _as_argument(option: Option) -> dict[str, Any]:
    """Returns the keywords of `add_argument` for an option."""
    if option.is_switch:
        return {"action": "store_false" if option.default else "store_true", "help": option.help}
    help = option.help
    if "{formats}" in help:
        help = help.format(formats=", ".join(writable_formats()))
    return {"action": "append" if option.default == () else "store", "metavar": option.metavar, "help": help}

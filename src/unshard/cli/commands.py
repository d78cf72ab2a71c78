"""The commands and their options."""

import time
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import App, Group, Parameter

import unshard
from unshard.cli import launch, printing
from unshard.cli.progress import progress_bar

app = App(
    name="unshard",
    version=unshard.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=False),
    help="""Get the plain PyTorch model back from any checkpoint.

For example:
  unshard inspect run/step-1000
  unshard convert run/step-1000 model.safetensors
  unshard diff run/step-1000 model.safetensors""",
)
Part = Literal["model", "optimizer", "all"]
Json = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
Memory = Annotated[str | None, Parameter(help="Memory for buffers, such as 256MB.")]


@Parameter(name="*", group=Group("How to read a source", sort_key=1))
@dataclass(kw_only=True)
class Reading:
    key: str | None = None
    "Which entry is the model, where there are several: ema, app.model."
    like: str | None = None
    "A checkpoint of the plain model. Settles prefixes, renumbered stages and hand-split tensors."
    fused: list[str] | None = None
    "GLOB=SIZES: the parts of a fused tensor, as in '*.qkv.*=4096,1024,1024'."
    replicas: list[str] | None = None
    "GLOB=first|last|mean: what to take where copies of a tensor differ."
    dtype: str | None = None
    "Cast floating-point weights, as to bfloat16."
    keep_dtype: list[str] | None = None
    "GLOB: weights that --dtype leaves alone."
    include: list[str] | None = None
    "GLOB: keep only these names."
    exclude: list[str] | None = None
    "GLOB: leave these names out."
    rename: list[str] | None = None
    "REGEX=TO: change names, as in '^model\\.='."
    keep_names: bool = False
    "Strip no wrapper names."
    merge_lora: bool = False
    "Fold PEFT's LoRA adapters into the weights, by the adapter_config.json beside the source."
    fill_from: str | None = None
    "A checkpoint that supplies the weights that the source left out."
    trim_padding: bool = False
    "Cut padded vocabulary rows to the shapes of --like."


def _options(reading: Reading | None) -> Any:
    return asdict(reading or Reading())


@app.command(sort_key=1, usage="Usage: unshard convert SOURCE DEST [OPTIONS]\n       unshard convert SOURCE... -o DEST")
def convert(
    paths: Annotated[list[str], Parameter(show=False)],
    /,
    *,
    output: Annotated[str | None, Parameter(name=("--output", "-o"))] = None,
    to: Literal["safetensors", "torch", "hf", "dcp", "sharded"] | None = None,
    part: Part = "model",
    max_shard_size: str | None = None,
    memory: Memory = None,
    overwrite: bool = False,
    dry_run: bool = False,
    no_sync: bool = False,
    reading: Reading | None = None,
) -> int:
    """Write the plain model, from a file, a folder or a URL.

    For example:
      unshard convert run/step-1000 model.safetensors
      unshard convert stage_*.pt -o model.pt --like initial.safetensors
      unshard convert run/ served/ --like base-model/ --dtype bfloat16
      unshard convert adapter/ merged/ --merge-lora --fill-from base-model/
      unshard convert run/step-1000 resume.pt --part all

    Parameters
    ----------
    output
        DEST, where there are several sources.
    to
        The format. By default from DEST: .safetensors; .pt, .pth, .bin or .ckpt; anything else is an hf folder.
    part
        What to write. By default the model.
    max_shard_size
        The largest file in a folder, such as 5GB.
    overwrite
        Replace an earlier output.
    dry_run
        Check and plan, but write nothing.
    no_sync
        Do not wait for the disk.
    """
    if output is None:
        if len(paths) != 2:
            raise unshard.UnshardError("Give SOURCE and DEST; or, for several sources, name DEST with -o.")
        paths, output = paths[:1], paths[1]
    started = time.monotonic()
    with progress_bar("Converting") as progress:
        result = launch.convert(
            paths,
            output,
            to=to,
            part=part,
            max_shard_size=max_shard_size,
            memory=memory,
            overwrite=overwrite,
            dry_run=dry_run,
            sync=not no_sync,
            progress=progress,
            **_options(reading),
        )
    printing.conversion(result, None if dry_run else time.monotonic() - started)
    return 0


@app.command(sort_key=2, usage="Usage: unshard inspect SOURCE... [OPTIONS]")
def inspect(
    sources: Annotated[list[str], Parameter(show=False)], /, *, as_json: Json = False, reading: Reading | None = None
) -> int:
    """Show what a checkpoint holds, from its metadata alone.

    For example:
      unshard inspect run/step-1000
      unshard inspect last.ckpt --json
    """
    description = unshard.inspect(sources, **_options(reading))
    (printing.as_json if as_json else printing.description)(description)
    return 0


@app.command(sort_key=3, usage="Usage: unshard verify SOURCE... [OPTIONS]")
def verify(
    sources: Annotated[list[str], Parameter(show=False)], /, *, memory: Memory = None, reading: Reading | None = None
) -> int:
    """Read everything: check coverage, checksums and replicas, and look for NaN and Inf. Exits 1 on damage.

    For example:
      unshard verify run/step-1000
    """
    with progress_bar("Verifying") as progress:
        result = unshard.verify(sources, memory=memory, progress=progress, **_options(reading))
    printing.verification(result)
    return int(not result.ok)


@app.command(sort_key=4, usage="Usage: unshard diff A B [OPTIONS]")
def diff(
    a: Annotated[str, Parameter(show=False)],
    b: Annotated[str, Parameter(show=False)],
    /,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    part: Part = "model",
    memory: Memory = None,
    as_json: Json = False,
    reading: Reading | None = None,
) -> int:
    """Compare two checkpoints of any formats and world sizes. Exits 1 if they differ.

    For example:
      unshard diff run/step-1000 model.safetensors
      unshard diff model.pt model-bf16.safetensors --rtol 0.01

    Parameters
    ----------
    atol
        Absolute tolerance. Without a tolerance, bits and dtypes must be equal.
    rtol
        Tolerance relative to B.
    part
        What to compare. By default the model.
    """
    with progress_bar("Comparing") as progress:
        options = _options(reading)
        result = unshard.diff(a, b, atol=atol, rtol=rtol, part=part, memory=memory, progress=progress, **options)
    if as_json:
        printing.as_json({"equal": result.equal, **asdict(result)})
    else:
        printing.comparison(result, a, b)
    return int(not result.equal)

"""What ds_to_universal writes: under `zero`, a folder per parameter with a file for its master and each state."""

from typing import Any

from unshard.catalog import Tensor
from unshard.catalog.tensor import checked_shape
from unshard.errors import DamageError, UnshardError, UnsupportedError
from unshard.formats.deepspeed.files import Tag, each, load, load_partitions
from unshard.formats.deepspeed.trained import Parameter, Trained, scalar
from unshard.formats.deepspeed.zero import ranks_of, stage_of
from unshard.storage import Location

FOLDER = "zero"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def read_universal(tag: Tag, states: list[dict[str, Any]], *, split: bool) -> Trained:
    """Reads the masters and the optimizer state of a universal checkpoint.

    With `split`, the model states give the shapes of tensor-parallel shards, and only the masters the whole ones.

    The folder also has files for buffers and for the further names of tied weights. Those are copies of the module's
    values in fp32, so only the parameters that the optimizer lists are read.
    """
    _refuse_round_robin(tag, states[0].get("ds_config"))
    root = tag.folder / FOLDER
    common = load_partitions(_existing(root / "optimizer_state.pt"))
    trained = Trained(ranks_of(common), stage_of(common), groups=common.get("param_groups", []))
    # Under ZeRO-3 there is a buffer per sub-group, and the step counts stay with those.
    buffers = [(number, key) for number, group in enumerate(trained.groups) for key in group["params"]]
    counts = common.get("optimizer_state_dict", {}).get("state", {})
    places = {
        name: (buffers[index] if buffers else (0, None), checked_shape(shape))
        for state in states
        for index, shapes in enumerate(state["param_shapes"])
        for name, shape in shapes.items()
    }
    saved = each(_read_parameter, [root / name for name in places])
    for (name, ((group, key), shape)), (master, state) in zip(places.items(), saved, strict=True):
        if isinstance(state, UnshardError):
            trained.problem, state = state, {}
        elif "step" in counts.get(key, ()):
            state.setdefault("step", scalar(counts[key]["step"]))
        whole = split or len(master.shape) > 1  # ZeRO-3 leaves them flat
        trained.parameters[name] = Parameter(master, master.shape if whole else shape, state, group)
    return trained


def _refuse_round_robin(tag: Tag, config: Any) -> None:
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if isinstance(zero, dict) and zero.get("round_robin_gradients") and not tag.is_zero3:
        raise UnsupportedError(
            f"{tag.folder} comes from a job with round_robin_gradients, whose parameters ds_to_universal mixes up. "
            "Give the checkpoint that it was made from.",
            path=tag.folder,
        )


def _read_parameter(folder: Location) -> tuple[Tensor, dict[str, Any] | UnshardError]:
    """Returns a parameter's master, and its optimizer state or the damage that keeps that from being read."""
    master = _tensor(folder / "fp32.pt")
    try:
        state: dict[str, Any] = {kind: _tensor(folder / f"{kind}.pt") for kind in _MOMENTS}
        if (folder / "step.pt").is_file():
            state["step"] = scalar(load(folder / "step.pt"))
    except DamageError as error:
        return master, error
    return master, state


def _tensor(file: Location) -> Tensor:
    saved = load(_existing(file))
    tensor = saved.get("param") if isinstance(saved, dict) else saved
    if not isinstance(tensor, Tensor):
        raise DamageError(f"{file} holds no tensor. Run ds_to_universal again.", path=file)
    return tensor


def _existing(file: Location) -> Location:
    if not file.is_file():
        raise DamageError(
            f"{file} is missing from the universal checkpoint. Copy it, or run ds_to_universal again.", path=file
        )
    return file

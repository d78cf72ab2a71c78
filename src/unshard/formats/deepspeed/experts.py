"""Mixture of experts. The files of the experts number them globally; ZeRO numbers them from zero on each rank."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from unshard.catalog import Tensor
from unshard.errors import UnsupportedError
from unshard.formats.deepspeed.files import Tag, each, load
from unshard.formats.deepspeed.flat import rounds_to
from unshard.formats.deepspeed.trained import Trained

_EXPERT = re.compile(r"(?P<layer>.*deepspeed_moe\.experts\.deepspeed_experts\.)(?P<number>[0-9]+)(?P<rest>\..*)")


def has_experts(tag: Tag, state: dict[str, Any]) -> bool:
    """Says whether the model is a mixture of experts.

    The gates stay in the model states, and show that there are experts even when their files are missing.
    """
    return bool(tag.experts) or any("deepspeed_moe.gate." in name for name in state["module"] or ())


@dataclass
class Experts:
    """The weights in the experts' files, by their global names. It is empty for a dense model."""

    entries: dict[str, Any]
    config: Any  # a dict, or the path of a file

    @staticmethod
    def of(tag: Tag, state: dict[str, Any]) -> "Experts":
        counts = state["num_experts"] if has_experts(tag, state) else ()
        entries: dict[str, Any] = {}
        for layer, count in enumerate([counts] if isinstance(counts, int) else counts):
            files = tag.experts.get(layer, {})
            numbers = tag.all_of(files, count, "expert", f"layer_{layer}_expert_*_model_states.pt")
            for saved in each(load, [files[number] for number in numbers]):
                entries |= saved
        return Experts(entries, state.get("ds_config"))

    def holders(self, names: Collection[str], sharers: int, world: int) -> Iterator[tuple[range, dict[str, str]]]:
        """Yields each set of ranks that partitions one buffer, with the global name that each of `names` has there.

        `sharers` ranks of all `world` share a buffer.
        """
        if sharers == world:
            yield range(world), {name: name for name in names}
            return
        size = world // sharers
        matches = [match for name in names if (match := _EXPERT.fullmatch(name))]
        if len(matches) < len(names) or world % sharers or not self.entries:
            raise UnsupportedError(
                f"A parameter group is partitioned over {sharers} of {world} ranks, and is not made of DeepSpeed's "
                "MoE experts. unshard does not know this layout; save the model from the running job instead."
            )
        local = {layer: self._count(layer) // size for layer in {match["layer"] for match in matches}}
        adjacent = isinstance(self.config, dict) and self.config.get("use_data_before_expert_parallelism")
        for rank in range(size):
            ranks = range(rank * sharers, (rank + 1) * sharers) if adjacent else range(rank, world, size)
            yield (
                ranks,
                {m[0]: f"{m['layer']}{rank * local[m['layer']] + int(m['number'])}{m['rest']}" for m in matches},
            )

    def _count(self, layer: str) -> int:
        """Returns the number of experts in a layer."""
        return len({name.removeprefix(layer).partition(".")[0] for name in self.entries if name.startswith(layer)})

    def confirm(self, trained: Trained) -> None:
        """Checks by their values that `holders` has matched the masters to the right experts.

        That is needed only where the checkpoint has the path of its config, and not the config itself.
        """
        if isinstance(self.config, dict):
            return
        for name, weight in self.entries.items():
            parameter = trained.parameters.get(name)
            if parameter and isinstance(weight, Tensor) and not rounds_to(parameter.master, weight):
                raise UnsupportedError(
                    f"The fp32 master of {name!r} is not where DeepSpeed puts it by default; the job may have set "
                    "use_data_before_expert_parallelism. To take the experts' own weights, give a copy of the folder "
                    "without the *_optim_states.pt files."
                )

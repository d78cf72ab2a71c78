"""One tag as catalogs: one for each pipeline stage and tensor-parallel rank."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from unshard.catalog import Catalog, Origin, Tensor
from unshard.catalog.values import Unreadable
from unshard.containers.entries import optimizer_state
from unshard.errors import AmbiguityError, DamageError, UnshardError, UnsupportedError
from unshard.formats.base import Request
from unshard.formats.deepspeed import pipeline, universal
from unshard.formats.deepspeed.experts import Experts, has_experts
from unshard.formats.deepspeed.files import Tag, each, load
from unshard.formats.deepspeed.module import (
    flattened,
    frozen_of,
    masters_of,
    name_in,
    with_gathered,
    with_masters,
)
from unshard.formats.deepspeed.trained import Trained, stock_optimizer
from unshard.formats.deepspeed.zero import NoMasters, read_zero
from unshard.info import Info
from unshard.messages import listed, notice
from unshard.options import flag

# Entries of the model states that say how the job was laid out. The others are the client's, or the engine's progress.
_LAYOUT = (
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params"),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names", "csr_tensor_module_names"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
    *("ds_autoep_layers", "num_experts", "ds_version"),
)
_UNUSED_FEATURES = ("lr_scheduler", "data_sampler", "random_ltd")
_FUSED_LAYOUTS = ("parameter_with_sub_params", "parameter_with_2_sub_params_cat_dim_0")


class TagReader:
    """Turns the files of one tag into catalogs."""

    def __init__(self, tag: Tag, request: Request) -> None:
        self.tag, self.request = tag, request
        # Under ZeRO-3 any rank's file serves here. Whether all are there is checked once their number is known.
        row = tag.states[min(tag.states)]
        first = load(row[min(row)])
        if first.get("mp_world_size", 1) == 1:
            tag.fold_sequence_ranks()
        files = {mp: row[min(row)] for mp, row in tag.states.items()}
        ranks = tag.all_of(files, first.get("mp_world_size", 1), "model-parallel rank", "*mp_rank_*_model_states.pt")
        self.states: list[dict[str, Any]] = [first, *each(load, [files[mp] for mp in ranks[1:]])]
        if len({state.get("global_steps") for state in self.states}) > 1:
            raise tag.mixed("its model states are from different steps")
        self.first = first
        self.is_pipeline = first["module"] is None
        self.is_universal = universal.FOLDER in tag.subfolders and not tag.partitions
        self.tp = len(self.states)
        if self.is_pipeline:
            recorded = first.get("checkpoint_parallel_dimensions", {}).get("tp_degree")
            self.tp = recorded or max(tag.layers, default=0) + 1

    def catalogs(self) -> list[Catalog]:
        self._refuse_unknown_variants()
        if self.is_universal:
            return self._universal()
        if self.is_pipeline:
            columns = [self._pipeline(tp) for tp in range(self.tp)]
            return [part for stage in zip(*columns, strict=True) for part in stage]
        return [self._module(mp) for mp in range(self.tp)]

    def _refuse_unknown_variants(self) -> None:
        folder, state = self.tag.folder, self.first
        is_moe = has_experts(self.tag, state)
        unknown = {
            "automatic expert parallelism (AutoEP)": state.get("ds_autoep_layers") or state.get("autoep_layers"),
            "MoE together with tensor or pipeline parallelism": is_moe and (self.is_pipeline or self.tp > 1),
        }
        for what in (what for what, applies in unknown.items() if applies):
            raise UnsupportedError(
                f"{folder} was saved with {what}, which unshard does not read. Gather it in the job.", path=folder
            )
        if is_moe and self.is_universal:
            raise UnsupportedError(
                f"ds_to_universal does not keep MoE experts apart. Give the source of {folder}.", path=folder
            )
        if self.tp == 1 or self.is_universal:
            return
        fact = f"{folder} was saved with tensor parallelism over {self.tp} ranks"
        if any((state.get("universal_checkpoint_info") or {}).get(key) for key in _FUSED_LAYOUTS):
            self.request.refuse(
                UnsupportedError(f"{fact}, with fused weights. Run DeepSpeed's ds_to_universal, and give its output.")
            )
        elif not self.request.has_reference and "like" not in self.request.passed:
            self.request.refuse(
                AmbiguityError(
                    f"{fact}. Pass {flag('like')} with a checkpoint of the plain model to show how its shards join, "
                    "or give the output of DeepSpeed's ds_to_universal."
                )
            )

    @cached_property
    def _experts(self) -> Experts:
        return Experts.of(self.tag, self.first)

    def _trained(self, mp: int) -> Trained:
        """Returns the masters and optimizer state of a model-parallel rank, without parameters if it has none."""
        state = self.states[mp]
        nothing = Trained(state.get("dp_world_size", 1))
        if not (self.tag.partitions or self.tag.is_zero3 or state.get("param_shapes")):
            return nothing
        try:
            trained = read_zero(self.tag, mp, state, self._experts)
        except NoMasters as error:
            if not self.tag.is_zero3:
                notice(f"{error.message} The weights are the module's own, not the fp32 masters.")
            elif self.tag.partitions:
                raise
            return replace(nothing, problem=error)
        self._experts.confirm(trained)
        return trained

    def _module(self, mp: int) -> Catalog:
        """Returns the part of one tensor-parallel rank of a model that is no pipeline."""
        trained = self._trained(mp)
        return self._catalog(mp, self._entries(mp, trained), trained)

    def _entries(self, mp: int, trained: Trained) -> dict[str, Any]:
        """Returns a model-parallel rank's state dict, with masters in place of placeholders and rounded weights."""
        state = self.states[mp]
        entries = flattened(state["module"] or {}) | self._experts.entries
        masters = masters_of(trained, entries)
        shared = self.first.get("shared_params") or {}  # only the job's first rank fills it in
        if state.get("frozen_param_shapes", {}) is None:
            self._mention_frozen(trained, entries.keys() - masters.keys() - {*shared, *state.get("buffer_names", ())})
        if not self.tag.is_zero3:
            return with_masters(entries, masters, shared)
        frozen = frozen_of(self.tag, mp, trained.ranks, state, entries)
        return with_gathered(entries, frozen | masters, shared, state.get("buffer_names", []))

    def _mention_frozen(self, trained: Trained, untrained: set[str]) -> None:
        """Gives a notice where frozen weights are, or may be, left out.

        From stage 2 on, the files list their frozen parameters unless those were left out. Stage 1 never does.
        """
        advice = self.request.advise("fill_from", "{} with the model that training started from adds them.")
        if (trained.stage or 0) >= 2:
            notice(f"It was saved with exclude_frozen_parameters, so frozen weights are absent.{advice}")
            return
        shows_frozen = any(not name.endswith("_extra_state") for name in untrained)
        if trained.parameters and advice and not shows_frozen and not self.request.has_reference:
            notice(
                "It has no frozen weights. Below ZeRO-2 the files do not say whether exclude_frozen_parameters "
                f"left some out.{self.request.advise('like', '{} checks that.')}"
            )

    def _pipeline(self, tp: int) -> list[Catalog]:
        """Returns a part for each pipeline stage of one tensor-parallel rank."""
        ranks = range(tp, len(self.states), self.tp)
        stages = [self._trained(mp) for mp in ranks]
        needed = [name for stage in stages for name in stage.parameters]
        needed += [name for mp in ranks for name in self.states[mp].get("buffer_names", ())]
        layers = pipeline.read_layers(self.tag, tp, needed)
        if not layers:
            raise DamageError(
                f"{self.tag.folder} lacks its pipeline's layer_*-model_states.pt files. Add them.", path=self.tag.folder
            )
        stages, aliases = pipeline.untied(stages, layers)
        masters = [masters_of(stage, layers) for stage in stages]
        aliases |= self.first.get("shared_params") or {}
        masters = [
            held | {a: held[first] for a, first in aliases.items() if first in held and a in layers} for held in masters
        ]
        if not self.request.has_reference:
            notice(
                "A pipeline's files do not list its layers, and a tied layer with a forward_fn writes none."
                + self.request.advise("like", "{} proves that no layer is missing, and adds the names of tied ones.")
            )
        return list(map(self._catalog, ranks, pipeline.by_stage(layers, masters), stages))

    def _universal(self) -> list[Catalog]:
        """Returns the parts of a checkpoint that ds_to_universal has written."""
        trained = universal.read_universal(self.tag, self.states, split=self.tp > 1)
        entries = self._entries(0, trained)
        if self.is_pipeline:
            notice("ds_to_universal keeps only a pipeline's trained parameters; frozen ones, if any, are absent.")
            lost = Unreadable("a buffer of a pipeline, which ds_to_universal does not keep")
            entries |= {name: lost for state in self.states for name in state.get("buffer_names", ())}
            return [self._catalog(0, entries, trained)]
        # What was not trained is still in tensor-parallel shards.
        whole = {entries[name_in(entries, name)] for name in trained.parameters}
        joined = {name for name, value in entries.items() if isinstance(value, Tensor) and value in whole}
        rests = [
            {name: value for name, value in self._entries(mp, trained).items() if name not in joined}
            for mp in range(1, self.tp)
        ]
        others = [self._catalog(mp, rest, Trained(trained.ranks)) for mp, rest in enumerate(rests, 1)]
        return [self._catalog(0, entries, trained), *others]

    def _catalog(self, mp: int, entries: dict[str, Any], trained: Trained) -> Catalog:
        """Builds a model-parallel rank's part from its weights, its optimizer state and the client's entries."""
        state = self.states[mp]
        origin = Origin(f"mp_rank_{mp:02}", mp // self.tp)
        catalog = Catalog(self._info(trained), optimizer_problem=trained.problem, origin=origin)
        for name, value in entries.items():
            (catalog.model if isinstance(value, Tensor) else catalog.model_values)[name] = value
        catalog.extra = {
            key: value
            for key, value in state.items()
            if key not in _LAYOUT and not (key in _UNUSED_FEATURES and value is None)
        }
        if unplaced := [name for name in catalog.model if name.startswith(pipeline.TIED) and self.is_pipeline]:
            notice(
                f"No file says which layers {listed(unplaced)} belong to. {flag('rename')} gives them a layer's number."
            )
        if trained.parameters:
            names = {name: name_in(entries, name) for name in trained.parameters}
            catalog.optimizers = [] if trained.problem else [stock_optimizer(trained, names, catalog.model)]
        elif state.get("optimizer") or self._experts.entries:
            self._add_whole_optimizer(catalog, state.get("optimizer") or {})
        return catalog

    def _add_whole_optimizer(self, catalog: Catalog, saved: dict[str, Any]) -> None:
        """Adds the optimizer of a job without ZeRO, whose model states hold its own state dict, keyed by position."""
        if "fp32_groups" in saved or "fp32_groups_flat" in saved:
            notice("Without ZeRO the fp32 masters have no names in the files, so the weights are the module's own.")
        nameless = {
            "is in flat buffers": "fp32_groups_flat" in saved or "base_optimizer_state" in saved,
            "is numbered from zero on each rank": self._experts.entries or len(self.states) > 1,
        }
        try:
            for how in (how for how, applies in nameless.items() if applies):
                raise UnsupportedError(
                    f"It {how}, and without ZeRO the files do not say which parameters it belongs to. Convert only "
                    "the model, or train with ZeRO stage 1."
                )
            catalog.optimizers = [optimizer_state(saved.get("optimizer_state_dict", saved))]
        except UnshardError as error:
            catalog.optimizer_problem = catalog.optimizer_problem or error

    def _info(self, trained: Trained) -> Info:
        kinds = {
            f"ZeRO-{trained.stage}": trained.stage,
            "pipeline": self.is_pipeline,
            "MoE": self.tag.experts,
            "universal": self.is_universal,
        }
        ranks = self.first.get("dp_world_size", trained.ranks)
        mesh = {"pp": len(self.states) // self.tp, "dp": ranks, "tp": self.tp}
        versions = {"deepspeed": "ds_version", "lightning": "pytorch-lightning_version"}
        step = self.first.get("global_steps")
        return Info(
            " ".join(["DeepSpeed", *(kind for kind, applies in kinds.items() if applies)]),
            world_size=int(ranks) * len(self.states),
            step=step if type(step) is int else None,
            mesh={axis: size for axis, size in mesh.items() if size > 1} if len(self.states) > 1 else {},
            versions={name: str(self.first[key]) for name, key in versions.items() if key in self.first},
        )

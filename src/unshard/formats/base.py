"""What a format is: one record, with its reader and its writer. docs/architecture.md shows how to add one."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from unshard.catalog import Catalog, Trait
from unshard.catalog.output import FileChecksums, OutputFile
from unshard.containers.distributed_objects import SavingJob
from unshard.containers.entries import as_catalog
from unshard.edits.configs import HEADER
from unshard.edits.several import one_model, require_known
from unshard.errors import UnshardError, parsing
from unshard.info import Info
from unshard.options import Part, flag
from unshard.schema import expect
from unshard.storage import Location, Stat

# Entries of a safetensors header that describe the file and not the model, so that they would be untrue of a result.
_ABOUT_THE_FILE = re.compile(r"format|unshard(\..*)?|DCP_.*|modelspec\.hash_sha256|sshs_.*hash")


@dataclass(frozen=True, eq=False)
class Request:
    """What a reader is told about the user's wishes."""

    key: str | None = None  # which entry is the model
    has_reference: bool = False  # a reference will prove that nothing is missing
    problems: list[str] | None = None  # given by `inspect`, which describes even what cannot be converted
    passed: frozenset[str] = frozenset()  # the options that the user gave, which no message may suggest again
    wants_model: bool = True  # false where only optimizer state is asked for
    wants_step: bool = False  # weights alone would not do, so in a run only a step can be meant
    files: tuple[str, ...] = ()  # only these of the folder are meant, as a step of a run
    wants_base: bool = False  # a folder's own model is meant, whatever steps lie beside it

    def advise(self, option: str, sentence: str) -> str:
        """Returns a sentence to append to a message, with the option for its `{}`; or nothing, if that was passed."""
        return "" if option in self.passed else " " + sentence.format(flag(option))

    def refuse(self, error: UnshardError) -> None:
        """Raises the error, or for `inspect` adds it to `problems`, since the rest can still be described."""
        if self.problems is None:
            raise error
        self.problems.append(error.message)


@dataclass(eq=False)
class Saved:
    """What one file, index or subfolder holds."""

    location: Location
    format: str
    tree: Any
    job: SavingJob = field(default_factory=SavingJob)
    recorded: Catalog | None = None  # the exact description, where unshard wrote the file
    metadata: dict[str, str] = field(default_factory=dict)
    world_size: int | None = None
    unsealed: str | None = None  # as in `Catalog`
    is_rewritten: bool = False  # as in `SafetensorsFile`
    traits: Trait = Trait.NONE

    def catalog(self, key: str | None = None, *, with_model: bool = True) -> Catalog:
        """Returns the contents as a catalog. `key` says which entry is the model, where there are several."""
        catalog = self._entry(key, with_model)
        header = {word: text for word, text in self.metadata.items() if not _ABOUT_THE_FILE.fullmatch(word)}
        return replace(catalog, traits=self.traits, configs=catalog.configs | ({HEADER: header} if header else {}))

    def _entry(self, key: str | None, with_model: bool) -> Catalog:
        """Returns unshard's own description where that serves `key`, and otherwise finds the model in the tree."""
        if self.recorded and (key is None or (self.recorded.models and key == ".")):
            return self.recorded
        if self.recorded and key in self.recorded.models:
            return one_model(self.recorded, key)
        if self.recorded and key and self.recorded.models:
            require_known(self.recorded, key, self.tree)
        with parsing(self.location):
            catalog = as_catalog(self.tree, Info(self.format, self.world_size), key, with_model=with_model)
        catalog.plain, catalog.unsealed = bool(self.recorded and self.recorded.plain), self.unsealed
        return catalog


class Order(NamedTuple):
    """What a save records about the others in its run."""

    sequence: int  # one more than the highest that it found
    after_step: int | None = None  # the highest step that it found among those without a sequence number
    keep: int | None = None  # which lets the next save finish its pruning
    lineage: str | None = None  # as in `runs.lineage`
    score: tuple[str, float | None] | None = None  # the entry of `extra` that says which save is the best


_ANY_NAME = re.compile(".*")
_RECORD = {
    "sequence": int,
    "has_state": bool,
    **dict.fromkeys(("after_step?", "keep?", "step?", "signature?"), int),
    "has_optimizer?": bool,
    "lineage?": str,
    "score?": (str, float | None),
}


class Beside(NamedTuple):
    """A folder whose tokenizer and other files may belong with a model."""

    folder: Location
    is_trained: bool = False  # its tokenizer is the one that training used, as against that of a base
    is_run: bool = False  # it holds other checkpoints too, so it is never this model's own folder


class Target(NamedTuple):
    """What a writer is told about its destination."""

    name: str  # of the file or folder
    part: Part = "model"  # the catalog holds only this
    max_shard_size: int | None = None
    config_folders: Sequence[Beside] = ()  # the first that has a file wins
    order: Order | None = None  # for a save


class OutputPlan(NamedTuple):
    """The files to write, as data. The engine streams their tensors in."""

    files: list[OutputFile]
    # The file that makes a folder a checkpoint, and its bytes. Without one, that is the last of `files`.
    last: tuple[str, Callable[[Mapping[str, FileChecksums]], bytes]] | None = None

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files] + ([self.last[0]] if self.last else [])


class SaveRecord(NamedTuple):
    """What an output of unshard says about how it was made."""

    saved: bool  # by a running job. A conversion may be of any step.
    has_state: bool | None  # it holds more than weights; None where only reading all of it would tell
    step: int | None = None
    order: Order | None = None
    time: float | None = None  # of the commit, which is all that the first releases recorded about the order
    has_optimizer: bool | None = None  # None in what earlier releases wrote
    signature: int | None = None  # a checksum of the names and shapes of its weights

    @staticmethod
    def of_save(catalog: Catalog, order: Order) -> "SaveRecord":
        """Returns the record for a job's save of this catalog."""
        has_state = bool(catalog.optimizers or catalog.extra or any(catalog.per_rank))
        signature = crc32(ascii(sorted((name, tuple(t.shape)) for name, t in catalog.model.items())).encode())
        return SaveRecord(True, has_state, catalog.info.step, order, None, bool(catalog.optimizers), signature)

    @staticmethod
    def of_record(record: Any) -> "SaveRecord":
        """Parses the entry `run` of a manifest or a header."""
        get = expect(record, _RECORD).get
        score = get("score") and tuple(get("score"))
        order = Order(record["sequence"], get("after_step"), get("keep"), get("lineage"), score)
        return SaveRecord(True, record["has_state"], get("step"), order, None, get("has_optimizer"), get("signature"))

    def record(self) -> dict[str, Any]:
        """Returns the entry `run` of a manifest or a header."""
        assert self.order is not None
        contents = {name: getattr(self, name) for name in ("step", "has_state", "has_optimizer", "signature")}
        return {**self.order._asdict(), **contents}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Format:
    """What the formats of files and of folders have in common."""

    name: str  # as `to` takes it
    plan_files: Callable[[Catalog, Target], OutputPlan] | None = None  # None for a format that is only read
    holds_state: bool = False  # `save` may put an optimizer and other state in it
    takes_config: bool = False  # its writer wants `Target.config_folders`
    recipe: str | None = None  # the framework whose layout it must have
    # For a format that `latest` and `keep` know. The result is None for what unshard did not write.
    read_save_record: Callable[[Location], SaveRecord | None] | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FileFormat(Format):
    """A format whose checkpoint is one file."""

    suffixes: tuple[str, ...]  # a destination with one of these gets this format
    recognises: Callable[[bytes], bool]  # by the first 384 bytes of a file, or all of a shorter one
    read: Callable[[Location], Saved]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FolderFormat(Format):
    """A format whose checkpoint is a folder."""

    # By the names in a folder. A folder that no format recognises is read as loose files.
    recognises: Callable[[dict[str, Stat]], bool] = lambda _: False
    # Gives one catalog per rank or stage, in order, or one for the whole. Where the names have misled, it gives None,
    # or the folder that this one only points to.
    read: Callable[[Location, Request], list[Catalog] | Location | None] = lambda *_: None
    # Of a file or folder that looks whole, this finds the checkpoint that it is only one rank's part of.
    enclosing: Callable[[Location], Location | None] = lambda _: None
    # The files and subfolders that its reader accounts for. Discovery names any other weights as left out.
    reads: re.Pattern[str] = _ANY_NAME
    # This finds the subfolder that `read` has read in place of the folder, where a file such as `latest` names one.
    follow_pointer: Callable[[Location], Location] = lambda folder: folder
    own_files: re.Pattern[str] | None = None  # the names that its writer gives, which a later output replaces
    # This lists the other files of the model in a folder, which must not mix with the one that replaces it.
    companions: Callable[[Location], list[str]] = lambda _: []
    index: str | None = None  # the one among them that makes the folder a checkpoint

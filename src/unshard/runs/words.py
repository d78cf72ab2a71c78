"""The one table of what words mean: in the names of files and folders, and among a checkpoint's entries."""

from enum import Flag, auto


class Meaning(Flag):
    """What a word says about the number after it, or about the name that it is in."""

    # What the number after the word is.
    STEP = auto()
    PLACE = auto()  # a place among the parts of one checkpoint: a shard, a stage or a whole replica
    VARIANT = auto()  # another run or variant, so a higher number is not newer
    PIECE = auto()  # another piece of the model
    METRIC = auto()
    # More about steps.
    PRUNED = auto()  # sure enough for `keep`, which removes what it takes for an earlier step
    SAVED = auto()  # what a run saves again and again, so that the number after it is likely a step
    CHECKPOINT = auto()  # in a folder's name, the number after it is a step
    ENTRY = auto()  # a checkpoint's entry of this name holds its step
    LAST = auto()  # the name of a run's last checkpoint
    # More about places.
    STAGE = auto()
    SLICE = auto()  # such a file is never the whole model
    PARALLEL = auto()  # beside such a word, `ep` is expert parallelism and not an epoch
    FROM_ONE = auto()  # it may count from 1
    COUNTS_ON = auto()  # it counts through all other axes, so it forms no grid with them
    CALLED_RANK = auto()  # in messages


# Of several entries that hold a step, the first in this table counts.
_WORDS = {
    **dict.fromkeys(("global_step", "global_steps"), Meaning.STEP | Meaning.PRUNED | Meaning.ENTRY),
    "globalstep": Meaning.STEP | Meaning.PRUNED,
    "globalsteps": Meaning.STEP | Meaning.PRUNED,
    **dict.fromkeys(("step", "steps", "iteration"), Meaning.STEP | Meaning.PRUNED | Meaning.ENTRY),
    "iter_num": Meaning.ENTRY,
    **dict.fromkeys(("epoch", "iter", "update", "it", "ba"), Meaning.STEP | Meaning.PRUNED),
    "batch": Meaning.STEP,
    "ep": Meaning.STEP | Meaning.SLICE,
    **dict.fromkeys(("checkpoint", "ckpt", "chkpt", "snapshot"), Meaning.CHECKPOINT | Meaning.PRUNED),
    "save": Meaning.CHECKPOINT | Meaning.SAVED,
    "version": Meaning.CHECKPOINT,
    **dict.fromkeys(("model", "weights", "state"), Meaning.SAVED),
    **dict.fromkeys(("last", "latest", "final"), Meaning.LAST),
    **dict.fromkeys(("rank", "worker", "gpu"), Meaning.PLACE | Meaning.COUNTS_ON),
    **dict.fromkeys(("random_states", "rng_state"), Meaning.PLACE | Meaning.CALLED_RANK),
    "node": Meaning.PLACE,
    "dp": Meaning.PLACE | Meaning.PARALLEL,
    "stage": Meaning.PLACE | Meaning.STAGE,
    "pp": Meaning.PLACE | Meaning.STAGE | Meaning.SLICE | Meaning.PARALLEL,
    **dict.fromkeys(("tp", "mp"), Meaning.PLACE | Meaning.SLICE | Meaning.PARALLEL),
    "shard": Meaning.PLACE | Meaning.SLICE | Meaning.FROM_ONE,
    "part": Meaning.PLACE | Meaning.FROM_ONE,
    "consolidated": Meaning.PLACE | Meaning.SLICE | Meaning.CALLED_RANK,
    "file": Meaning.SLICE | Meaning.FROM_ONE | Meaning.COUNTS_ON,  # stands for the first number of `1-of-3`
    **dict.fromkeys(("seed", "fold", "trial", "run", "exp", "lr", "v", "fp", "bf", "int"), Meaning.VARIANT),
    **dict.fromkeys(("layer", "block", "expert", "chunk"), Meaning.PIECE),
    **dict.fromkeys(("loss", "acc", "accuracy", "score", "ppl"), Meaning.METRIC),
}


def meaning_of(word: str) -> Meaning:
    return _WORDS.get(word, Meaning(0))


def means(word: str, meaning: Meaning) -> bool:
    return meaning in meaning_of(word)


def words_for(meaning: Meaning) -> list[str]:
    """Returns the words that have any of these meanings."""
    return [word for word, meanings in _WORDS.items() if meaning & meanings]


def any_of(meaning: Meaning) -> str:
    """Returns the words as alternatives of a regular expression."""
    return "|".join(words_for(meaning))

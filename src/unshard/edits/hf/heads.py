"""A model that was fine-tuned with another head than its base has, as a reward model is, or with more tokens."""

from collections.abc import Collection, Mapping

from unshard.catalog import Skeleton, Tensor
from unshard.edits.configs import CONFIG, Config
from unshard.edits.hf.tied_head import head_and_embedding
from unshard.edits.names.renumber import NUMBER
from unshard.messages import notice
from unshard.patterns import regex

_TASK_HEADS = ("score", "classifier", "qa_outputs")
_TASKS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}
_PRETRAINING_CLASS = regex(r"(\w+?)(ForCausalLM|ForMaskedLM|ForPreTraining|LMHeadModel|Model)")


def _top(name: str) -> str:
    return name.partition(".")[0]


def replaced_head(trained: Collection[str], base: Collection[str]) -> set[str]:
    """Returns the names of the base's head, if the trained model has one for a task instead."""
    own, theirs = set(map(_top, trained)), set(map(_top, base))
    if not own.intersection(_TASK_HEADS) - theirs:
        return set()
    body = {_top(name) for name in base if NUMBER.search(name)} & own
    return {name for name in base if _top(name) not in own} if len(body) == 1 else set()


def as_fine_tuned(reference: Skeleton, model: Mapping[str, Tensor]) -> Skeleton:
    """Gives the reference the model's own head and added tokens, which a config can describe."""
    old = replaced_head(model, reference)
    shapes = {name: shape for name, shape in reference.shapes.items() if name not in old}
    if old or not any(_top(name) in _TASK_HEADS for name in reference):
        tops = set(map(_top, reference))
        is_task = any(_top(name) in _TASK_HEADS for name in model)
        shapes |= {name: t.shape for name, t in model.items() if is_task and _top(name) not in tops}
    _, embedding = head_and_embedding(model)
    if embedding in shapes and embedding and (rows := model[embedding].shape[0]) > (before := shapes[embedding][0]):
        held = {reference.first_name(name): tensor.shape for name, tensor in model.items()}
        for name, shape in shapes.items():
            if shape[:1] == (before,) and held.get(reference.first_name(name)) == (rows, *shape[1:]):
                shapes[name] = (rows, *shape[1:])
    ties = {name: first for name, first in reference.ties.items() if name in shapes and first in shapes}
    return Skeleton(shapes, ties, reference.ordered)


def with_task(config: Config, model: Mapping[str, Tensor], task_type: object) -> Config:
    """`task_type` is that of the model's PEFT adapter, if it had one."""
    heads = [name for name, tensor in model.items() if _top(name) in _TASK_HEADS and len(tensor.shape) == 2]
    named = _PRETRAINING_CLASS.fullmatch(str(next(iter(config.get("architectures") or ()), "")))
    if not heads or not named or head_and_embedding(model)[0]:
        return config
    last = max(heads, key=lambda name: "dense" not in name)  # RoBERTa's has a hidden layer
    labels = model[last].shape[0]
    task = _TASKS.get(str(task_type)) or _task_by_shape(last, model)
    result = dict(config)
    if len(config.get("id2label") or "01") != labels:
        result["id2label"] = {str(number): f"LABEL_{number}" for number in range(labels)}
        result["label2id"] = {f"LABEL_{number}": number for number in range(labels)}
    if task == _TASKS["SEQ_CLS"] and _top(last) == "score" and config.get("pad_token_id", 0) is None:
        notice(f"{CONFIG} has no pad_token_id, which this head needs for batches. Set the one that training used.")
    if task is None:
        notice(f"Nothing says which task {last!r} is for. Set `architectures` in {CONFIG}, which has {named[0]}.")
        return result
    notice(f"The model has the head {last!r}, so {CONFIG} now names {named[1]}For{task}, and not {named[0]}.")
    return result | {"architectures": [f"{named[1]}For{task}"]}


def _task_by_shape(head: str, model: Mapping[str, Tensor]) -> str | None:
    if head == "score.weight":
        return _TASKS["TOKEN_CLS" if "score.bias" in model else "SEQ_CLS"]
    return _TASKS["QUESTION_ANS"] if _top(head) == "qa_outputs" else None

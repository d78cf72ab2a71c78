"""What a tokenizer's files say about its model: the rows that an embedding needs, and the ids of special tokens."""

from collections.abc import Iterable
from typing import Any

from unshard.edits.configs import CONFIG
from unshard.errors import UnsupportedError, parsing, tolerating_errors
from unshard.formats.files import read_json
from unshard.schema import expect
from unshard.storage import Location

_CONFIG = "tokenizer_config.json"
_SPECIAL = ("bos_token", "eos_token", "pad_token")


def added_tokens(folder: Location) -> dict[str, int]:
    """Returns the id of each added token. The special ones are among them."""
    ids: dict[str, int] = {}
    for place in (folder, folder / "huggingface"):  # verl uses that subfolder
        with tolerating_errors():
            if (file := place / "added_tokens.json").is_file():
                ids |= read_json(file, {str: int})
            if (file := place / _CONFIG).is_file():
                added = read_json(file, {"added_tokens_decoder?": dict}).get("added_tokens_decoder") or {}
                ids |= {_text(token) or key: int(key) for key, token in added.items() if key.isdecimal()}
            if (file := place / "tokenizer.json").is_file():
                added = read_json(file, {"added_tokens?": [{"id": int}]}).get("added_tokens") or ()
                ids |= {_text(token) or str(token["id"]): token["id"] for token in added}
    return ids


def count_tokens(folder: Location) -> int:
    """Returns one more than the highest id of an added token, or 0 where the folder lists none."""
    return max(added_tokens(folder).values(), default=-1) + 1


def changed_token_ids(trained: Iterable[Location], bases: Iterable[Location]) -> dict[str, int]:
    """Returns the bos, eos and pad ids in which a trained tokenizer differs from its base's, keyed as in a config.

    Of each list of folders, the first that has a tokenizer counts.
    """
    tokens = _special_tokens(trained)
    before = _special_tokens(bases) if tokens else {}
    changed = {key: token for key, token in tokens.items() if token != before.get(key)}
    for key, (text, number) in changed.items():
        if number is None and key in before and text != before[key][0]:
            raise UnsupportedError(
                f"The trained tokenizer's {key} is {text!r}, not the base's {before[key][0]!r}, and its files give no "
                f"id for that. Put the trained model's {CONFIG} beside the checkpoint, or its tokenizer.json."
            )
    return {f"{key}_id": number for key, (_, number) in changed.items() if number is not None}


def _special_tokens(folders: Iterable[Location]) -> dict[str, tuple[str, int | None]]:
    """Returns the text and the id of the first tokenizer's bos, eos and pad tokens. An unknown id is None."""
    for folder in folders:
        with tolerating_errors():
            if (folder / _CONFIG).is_file():
                settings, ids = read_json(folder / _CONFIG, dict), added_tokens(folder)
                texts = {key: text for key in _SPECIAL if (text := _text(settings.get(key)))}
                if not ids.keys() >= set(texts.values()):  # an ordinary word was made special
                    ids = _vocabulary(folder) | ids
                return {key: (text, ids.get(text)) for key, text in texts.items()}
    return {}


def _vocabulary(folder: Location) -> dict[str, int]:
    """Returns the id of each ordinary token, or nothing where no JSON file lists them."""
    with tolerating_errors():
        if (file := folder / "tokenizer.json").is_file():
            words = read_json(file, {"model": dict})["model"].get("vocab") or {}
            with parsing(file):
                if isinstance(words, list):  # Unigram's pairs of a text and a score
                    return {text: number for number, (text, _) in enumerate(expect(words, [(str, object)]))}
                return expect(words, {str: int})
        if (file := folder / "vocab.json").is_file():
            return read_json(file, {str: int})
    return {}


def _text(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""

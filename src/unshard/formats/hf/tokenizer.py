"""What a tokenizer's files say about its model: the rows that an embedding needs, and the ids of special tokens."""

from collections.abc import Iterable
from typing import Any

from unshard.errors import tolerating_errors
from unshard.formats.files import read_json
from unshard.storage import Location

_CONFIG = "tokenizer_config.json"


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


def special_token_ids(folders: Iterable[Location]) -> dict[str, int]:
    """Returns the bos, eos and pad ids of the first tokenizer in the folders, keyed as in a model's config."""
    for folder in folders:
        with tolerating_errors():
            if (folder / _CONFIG).is_file():
                settings, ids = read_json(folder / _CONFIG, dict), added_tokens(folder)
                texts = {f"{key}_id": _text(settings.get(key)) for key in ("bos_token", "eos_token", "pad_token")}
                return {key: ids[text] for key, text in texts.items() if text in ids}
    return {}


def _text(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""

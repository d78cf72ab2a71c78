"""Keeping credentials out of a folder that may be published."""

import re
from collections.abc import Mapping
from typing import Any

from unshard.messages import URL_LOGIN, notice

_NAME = r"(?:api|access|secret|private|account|wandb)[_-]?key(?:_id)?|secret|passw(?:or)?d|credentials?|authorization"
_SECRET_NAME = re.compile(rf"(?i)(.*[_.-])?({_NAME})")
_TOKEN_NAME = re.compile(r"(?i)token|(.*[_.-])?(hf|hub|huggingface|auth|access|api|github|bearer|session)[_-]?token")
_SECRET_TEXT = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_\w{36,}|github_pat_\w{50,}|sk-[\w-]{32,})"
    rf"|-----BEGIN [A-Z ]*PRIVATE KEY|\b[a-z0-9]{{2,8}}://(?:{URL_LOGIN})|[?&](?:X-Amz-Signature|sig)=[\w%]{{16}}"
)
# A name, and a literal for it, as in a script, a YAML file or a shell's environment. Placeholders do not count.
_ASSIGNMENT = re.compile(
    rf"""(?im)(?:{_NAME}|(?:hf|hub|auth|access|api)[_-]?token)["']?[ \t]*[:=][ \t]*"""
    r"""(?!["']?(?:your|my|xxx|none|null|true|false|empty|dummy|token))(?:["'][\w/+=-]{4,}["']|[\w/+=-]{4,}[ \t\r]*$)"""
)


def holds_secret(text: str) -> bool:
    """Says whether a text has something that looks like a credential, or assigns a literal to a credential's name."""
    return bool(_SECRET_TEXT.search(text) or _ASSIGNMENT.search(text))


def without_secrets(settings: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Returns the settings without those that are credentials, at any depth."""
    kept = {}
    for key, value in settings.items():
        if _is_secret(str(key), value):
            notice(f"Left out of {where}, since it is a credential: {key!r}.")
        else:
            is_table = str(key).endswith(("2id", "2label", "_to_id", "vocab"))  # where the keys are words of the data
            kept[key] = without_secrets(value, where) if isinstance(value, dict) and not is_table else value
    return kept


def _is_secret(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_secret(key, item) for item in value)
    if not isinstance(value, str) or not value:
        return False
    is_word = value[0] in "<[" or len(value) < 6  # a tokenizer's settings have tokens too
    return bool(
        _SECRET_NAME.fullmatch(key) or (_TOKEN_NAME.fullmatch(key) and not is_word) or _SECRET_TEXT.search(value)
    )

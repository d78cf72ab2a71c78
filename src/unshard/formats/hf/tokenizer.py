"""What a tokenizer's files say about the rows that an embedding needs."""

from unshard.errors import tolerating_errors
from unshard.formats.files import read_json
from unshard.storage import Location


def count_tokens(folder: Location) -> int:
    """Returns one more than the highest id of an added token, or 0 where the folder lists none."""
    ids = [-1]
    for place in (folder, folder / "huggingface"):  # verl uses that subfolder
        with tolerating_errors():
            if (file := place / "added_tokens.json").is_file():
                ids += read_json(file, {str: int}).values()
            if (file := place / "tokenizer_config.json").is_file():
                added = read_json(file, {"added_tokens_decoder?": dict}).get("added_tokens_decoder") or ()
                ids += [int(key) for key in added if key.isdecimal()]
            if (file := place / "tokenizer.json").is_file():
                added = read_json(file, {"added_tokens?": [{"id": int}]}).get("added_tokens") or ()
                ids += [token["id"] for token in added]
    return max(ids) + 1

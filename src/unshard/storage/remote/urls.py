"""URLs, and keeping the credentials in and around them out of messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from unshard.messages import URL_LOGIN, without_credentials

_URL = re.compile(
    rf"(?P<before>(?:\w+::)*)(?P<scheme>[A-Za-z][\w+.-]*)://(?P<login>{URL_LOGIN})?"
    r"(?P<rest>.*?)(?P<after>::\w+(?::.*)?)?",
    re.DOTALL,
)
_QUERY = re.compile(r"\?[\w%.-]+=[^\s'\"]*")  # a driver may quote a request without its scheme
_SECRET_NAME = re.compile(r"key|secret|token|passw|credential|auth|connection_string|sas|cookie", re.IGNORECASE)
_ENVIRONMENTS = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_", "HF_")


class Route(NamedTuple):
    """All of a URL but its path: what the files of one store have in common."""

    before: str  # such as `simplecache::`
    scheme: str
    login: str
    after: str  # a query, or the further links of a chain

    def url(self, path: str) -> str:
        """Returns the full URL of a path. It includes the credentials, so it is never for a message."""
        return f"{self.before}{self.scheme}://{self.login}{path}{self.after}"


def split_url(text: str) -> tuple[Route, str] | None:
    """Splits a URL into its route and its path. Returns None for a local path."""
    match = _URL.fullmatch(text)
    if match is None or match["scheme"] in ("file", "local"):
        return None
    scheme, path, after = match["scheme"].lower(), match["rest"], match["after"] or ""
    if scheme in ("http", "https"):
        path, mark, query = path.partition("?")
        after = mark + query + after
    return Route(match["before"], scheme, match["login"] or "", after), path.rstrip("/")


def without_secrets(text: str, route: Route, options: Mapping[str, Any]) -> str:
    """Removes the credentials of the URL, the options and the environment from a driver's or a server's text."""
    environment = {name: value for name, value in os.environ.items() if name.startswith(_ENVIRONMENTS)}
    password = route.login.removesuffix("@").split(":", 1)[-1]
    secrets = {password, unquote(password), *re.findall(r"=([^&]{8,})", route.after), *_secrets([options, environment])}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return _QUERY.sub("", without_credentials(text))


def _secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Yields each string in nested options that stands under a key named like a credential."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, is_secret)
    elif is_secret and isinstance(value, str):
        yield value

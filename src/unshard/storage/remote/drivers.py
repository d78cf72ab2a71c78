"""From a URL to the store that serves it. Importing this imports fsspec."""

from collections.abc import Mapping
from typing import Any

import fsspec

from unshard.errors import UnshardError
from unshard.storage.remote.fsspec_store import PlainStore
from unshard.storage.remote.s3 import S3Store
from unshard.storage.remote.store import Store, described
from unshard.storage.remote.urls import Route, without_secrets


def connect(route: Route, path: str, options: Mapping[str, Any]) -> Store:
    is_s3 = route.scheme in ("s3", "s3a")
    if route.scheme not in fsspec.available_protocols() and route.scheme not in fsspec.registry:
        raise UnshardError(
            f"No driver is known for {route.scheme}:// URLs. Check the URL, or install its fsspec driver."
        )
    if is_s3 and route.login:
        raise UnshardError(
            "An S3 URL takes no credentials. Put them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in a profile."
        )
    try:
        if is_s3 and not route.before and not route.after:
            return S3Store(route, options)
        return PlainStore(route, path, options)
    except ImportError as error:
        advice = "Install s3fs, as unshard's extra [s3] does" if is_s3 else str(error).rstrip(".")
        message = f"The driver for {route.scheme}:// URLs is missing. {advice}."
    except Exception as error:
        message = f"Cannot reach {route.scheme}://{path} ({described(error)}). Check the URL and the storage options."
    raise UnshardError(without_secrets(message, route, options))

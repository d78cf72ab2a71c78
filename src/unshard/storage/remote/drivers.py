"""From a URL to the store that serves it. Importing this imports fsspec."""

from collections.abc import Mapping
from typing import Any

import fsspec

from unshard.errors import StorageError, UsageError
from unshard.storage.remote.clouds import AzureStore, GoogleStore
from unshard.storage.remote.fsspec_store import PlainStore
from unshard.storage.remote.s3 import S3Store
from unshard.storage.remote.store import Store, described
from unshard.storage.remote.urls import Route, without_secrets

_CLOUDS = {"gs": GoogleStore, "gcs": GoogleStore, "az": AzureStore, "abfs": AzureStore, "abfss": AzureStore}
_INSTALLS = {
    **dict.fromkeys(("s3", "s3a"), "Install s3fs, as unshard's extra [s3] does"),
    "hf": "Install huggingface_hub",
}


def connect(route: Route, path: str, options: Mapping[str, Any]) -> Store:
    """Returns the store for a URL, or raises an error that says which driver is missing or what failed."""
    is_s3 = route.scheme in ("s3", "s3a")
    if route.scheme not in fsspec.available_protocols() and route.scheme not in fsspec.registry:
        raise StorageError(
            f"No driver is known for {route.scheme}:// URLs. Check the URL, or install its fsspec driver."
        )
    if is_s3 and route.login:
        raise UsageError(
            "An S3 URL takes no credentials. Put them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in a profile."
        )
    try:
        if is_s3 and not route.before and not route.after:
            return S3Store(route, options)
        if route.scheme == "hf" and not route.before and not route.after and not path.startswith("buckets/"):
            from unshard.storage.remote.hub import HubStore

            return HubStore(route, path, options)
        # A chained URL gives the driver of its first link.
        return (PlainStore if route.before else _CLOUDS.get(route.scheme, PlainStore))(route, path, options)
    except ImportError as error:
        advice = _INSTALLS.get(route.scheme, str(error).rstrip("."))
        message = f"The driver for {route.scheme}:// URLs is missing. {advice}."
    except Exception as error:
        message = f"Cannot reach {route.scheme}://{path} ({described(error)}). Check the URL and the storage options."
    raise StorageError(without_secrets(message, route, options))

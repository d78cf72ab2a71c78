"""NeMo's `.nemo` files: a tar archive, in which a model of one rank is one torch file."""

import io
import tarfile
from typing import Any

from unshard.containers.torch_file import read_torch_file
from unshard.containers.torch_objects import Loaded
from unshard.errors import DamageError, Foreign
from unshard.storage import File

_WEIGHTS = "model_weights.ckpt"
_MOST_MEMBERS = 1000  # an archive of more is a data set


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def read_nemo_archive(file: File) -> Loaded:
    """Reads the torch file inside a `.nemo` archive in place, without unpacking it."""
    try:
        with tarfile.open(fileobj=_Stream(file), mode="r:") as archive:
            members = [member for member, _ in zip(archive, range(_MOST_MEMBERS), strict=False)]
    except tarfile.TarError as error:
        raise DamageError(f"{file} is a damaged tar archive ({error}). Try another copy.", path=file) from None
    weights = [member for member in members if member.name.endswith((".ckpt", ".pt", ".distcp", ".safetensors"))]
    if [member.name.removeprefix("./") for member in weights] != [_WEIGHTS] or not weights[0].isreg():
        raise Foreign(
            f"{file} is a tar archive. If it holds a checkpoint, unpack it with `tar -xf`, and give the folder.",
            path=file,
        )
    file.require(weights[0].offset_data, weights[0].size)
    return read_torch_file(file, weights[0].offset_data, weights[0].size)


class _Stream(io.RawIOBase):
    """A `File` as the seekable stream that `tarfile` needs."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        size = min(size, self._file.size - self._at)
        data = self._file.read(self._at, size) if size > 0 else b""
        self._at += len(data)
        return data

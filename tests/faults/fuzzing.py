"""Feeds any bytes to one of the parsers, inside an otherwise sound checkpoint. Only a check may refuse them.

test_fuzz.py drives this with hypothesis. For a longer, coverage-guided run, install atheris and give a folder made by
the `samples` fixture:

    python -m tests.faults.fuzzing SAMPLES TARGET -max_total_time=600
"""

import io
import logging
import shutil
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from zlib_ng.zlib_ng import crc32

# For each target: the checkpoint, the file in it that is replaced, and the record in that file, if any.
TARGETS = {
    "pickle": ("module.pt", "", "data.pkl"),
    "dtensor pickle": ("per-rank", "rank1.pt", "data.pkl"),
    "own record": ("own.pt", "", "unshard.json"),
    "zip": ("zip.pt", "", None),
    "legacy": ("legacy.pt", "", None),
    "safetensors": ("plain.safetensors", "", None),
    "index": ("hf", "model.safetensors.index.json", None),
    "dcp metadata": ("dcp", ".metadata", None),
    "manifest": ("unshard", "unshard.json", None),
}


class Target:
    def __init__(self, samples, name, scratch):
        checkpoint, file, self._record = TARGETS[name]
        self._source, self._out, self._name = scratch / checkpoint, scratch / "out.pt", name
        (shutil.copytree if file else shutil.copyfile)(samples / checkpoint, self._source)
        self._file = self._source / file
        self.seed = self._file.read_bytes()
        if self._record:
            with zipfile.ZipFile(self._file) as archive:
                self._records = {record: archive.read(record) for record in archive.namelist()}
            self._record = next(record for record in self._records if record.endswith(self._record))
            self.seed = self._records[self._record]

    def _file_with(self, data):
        """Checksums are made to fit, or nothing would get past them."""
        if self._name == "manifest":
            return b'{"crc32":"%08x",' % crc32(b"{" + data[20:]) + data[20:]
        if not self._record:
            return data
        out = io.BytesIO()
        with zipfile.ZipFile(out, "w") as archive:
            for record, content in (self._records | {self._record: data}).items():
                archive.writestr(record, content)
        return out.getvalue()

    def __call__(self, data):
        import unshard
        from tests.support.damage import only_deliberate_errors

        self._file.write_bytes(self._file_with(data))
        with only_deliberate_errors(), suppress(unshard.UnshardError):
            unshard.inspect(self._source)
            # A mutated stride can describe gigabytes, so only what is small is written.
            if unshard.convert(self._source, self._out, part="all", overwrite=True, dry_run=True).nbytes < 1e6:
                unshard.convert(self._source, self._out, part="all", overwrite=True, sync=False)
                return True
        return False


def main():
    import atheris

    with atheris.instrument_imports(include=["unshard"]):
        import unshard.api.convert
        import unshard.api.inspect  # noqa: F401

    logging.disable()
    with tempfile.TemporaryDirectory() as scratch:
        target = Target(Path(sys.argv[1]), sys.argv[2], Path(scratch))
        (corpus := Path(scratch, "corpus")).mkdir()
        (corpus / "seed").write_bytes(target.seed)
        atheris.Setup([sys.argv[0], str(corpus), *sys.argv[3:]], lambda data: target(data) and None)
        atheris.Fuzz()


if __name__ == "__main__":
    main()

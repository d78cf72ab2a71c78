"""unshard's own folder."""

from unshard.catalog import Catalog
from unshard.formats.base import FolderFormat, Layout, Target
from unshard.formats.sharded.reader import MANIFEST, OWN_FILES, STATE_FOLDER, read, read_stamp, recognises
from unshard.patterns import regex


def _lay_out(catalog: Catalog, target: Target) -> Layout:
    from unshard.formats.sharded.writer import lay_out  # here, since every command loads this record

    return lay_out(catalog, target)


FORMAT = FolderFormat(
    name="sharded",
    recognises=recognises,
    read=read,
    reads=regex(f"{OWN_FILES.pattern}|{STATE_FOLDER}"),
    lay_out=_lay_out,
    own_files=OWN_FILES,
    index=MANIFEST,
    holds_state=True,
    read_stamp=read_stamp,
)

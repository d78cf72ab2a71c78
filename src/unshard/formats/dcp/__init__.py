"""The folder of torch.distributed.checkpoint."""

from unshard.catalog import Catalog
from unshard.formats.base import FolderFormat, Layout, Target
from unshard.formats.dcp.reader import METADATA, OWN_FILES, READS, read, recognises


def _lay_out(catalog: Catalog, target: Target) -> Layout:
    from unshard.formats.dcp.writer import lay_out  # here, since every command loads this record

    return lay_out(catalog, target)


FORMAT = FolderFormat(
    name="dcp",
    recognises=recognises,
    read=read,
    reads=READS,
    lay_out=_lay_out,
    own_files=OWN_FILES,
    index=METADATA,
    holds_state=True,
)

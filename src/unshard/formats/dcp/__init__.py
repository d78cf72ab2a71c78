"""The folder of torch.distributed.checkpoint."""

from unshard.formats.base import FolderFormat
from unshard.formats.dcp.reader import METADATA, READS, read, recognises
from unshard.formats.dcp.writer import OWN_FILES, lay_out

FORMAT = FolderFormat(
    name="dcp",
    recognises=recognises,
    read=read,
    reads=READS,
    lay_out=lay_out,
    own_files=OWN_FILES,
    index=METADATA,
    holds_state=True,
)

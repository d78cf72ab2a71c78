"""The folder of torch.distributed.checkpoint."""

from unshard.formats.base import FolderFormat
from unshard.formats.dcp.reader import METADATA, OWN_FILES, READS, read, recognises
from unshard.formats.dcp.writer import plan_files

FORMAT = FolderFormat(
    name="dcp",
    recognises=recognises,
    read=read,
    reads=READS,
    plan_files=plan_files,
    own_files=OWN_FILES,
    index=METADATA,
    holds_state=True,
)

"""What Megatron saves."""

from unshard.formats.base import FolderFormat
from unshard.formats.megatron.reader import READS, enclosing, find_iteration, read, recognises

FORMAT = FolderFormat(
    name="megatron", recognises=recognises, read=read, reads=READS, follow_pointer=find_iteration, enclosing=enclosing
)

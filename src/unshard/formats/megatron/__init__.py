"""What Megatron saves, and what its loader takes."""

from unshard.edits.configs import MEGATRON
from unshard.formats.base import FolderFormat
from unshard.formats.megatron.reader import BACKEND, READS, enclosing, find_iteration, read, recognises
from unshard.formats.megatron.writer import OWN_FILES, plan_files

FORMAT = FolderFormat(
    name="megatron",
    recognises=recognises,
    read=read,
    reads=READS,
    follow_pointer=find_iteration,
    enclosing=enclosing,
    plan_files=plan_files,
    recipe=MEGATRON,
    own_files=OWN_FILES,
    index=BACKEND,
)

"""What ColossalAI's Booster saves."""

from unshard.formats.base import FolderFormat
from unshard.formats.colossalai.reader import READS, read, recognises

FORMAT = FolderFormat(name="colossalai", recognises=recognises, read=read, reads=READS)

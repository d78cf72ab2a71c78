"""unshard's own folder."""

import re

from unshard.formats.base import FolderFormat
from unshard.formats.sharded.reader import MANIFEST, read, read_stamp, recognises
from unshard.formats.sharded.writer import OWN_FILES, STATE_FOLDER, lay_out

FORMAT = FolderFormat(
    name="sharded",
    recognises=recognises,
    read=read,
    reads=re.compile(f"{OWN_FILES.pattern}|{STATE_FOLDER}"),
    lay_out=lay_out,
    own_files=OWN_FILES,
    index=MANIFEST,
    holds_state=True,
    read_stamp=read_stamp,
)

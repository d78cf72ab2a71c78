"""unshard's own folder."""

import re

from unshard.formats.base import FolderFormat
from unshard.formats.sharded.reader import MANIFEST, OWN_FILES, STATE_FOLDER, read, read_save_record, recognises
from unshard.formats.sharded.writer import plan_files

FORMAT = FolderFormat(
    name="sharded",
    recognises=recognises,
    read=read,
    reads=re.compile(f"{OWN_FILES.pattern}|{STATE_FOLDER}"),
    plan_files=plan_files,
    own_files=OWN_FILES,
    index=MANIFEST,
    holds_state=True,
    read_save_record=read_save_record,
)

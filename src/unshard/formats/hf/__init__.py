"""The folder that transformers' `save_pretrained` writes."""

from unshard.formats.base import FolderFormat
from unshard.formats.hf.writer import INDEX, OWN_FILES, earlier_companions, lay_out

FORMAT = FolderFormat(
    name="hf", lay_out=lay_out, own_files=OWN_FILES, companions=earlier_companions, index=INDEX, takes_config=True
)

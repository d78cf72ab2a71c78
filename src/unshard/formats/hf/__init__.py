"""The folder that transformers' `save_pretrained` writes."""

from unshard.formats.base import FolderFormat
from unshard.formats.hf.writer import INDEX, OWN_FILES, earlier_companions, plan_files

FORMAT = FolderFormat(
    name="hf", plan_files=plan_files, own_files=OWN_FILES, companions=earlier_companions, index=INDEX, takes_config=True
)

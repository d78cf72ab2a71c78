"""The examples in the README and the docs. One with a title is run by the test that asks for that title."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.folders import ROOT


class Block(NamedTuple):
    page: str
    language: str
    title: str
    code: str


PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCKS = [
    Block(page, *groups)
    for page, text in PAGES.items()
    for groups in re.findall(r'(?ms)^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', text)
]


def run_example(title, /, **names):
    """Runs the blocks with this title in the working folder, and returns the names that they leave."""
    blocks = [block for block in BLOCKS if block.title == title]
    assert blocks, f"the docs have no example {title!r}"
    for block in blocks:
        if block.language == "python":
            exec(block.code, names)
        else:
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            subprocess.run(["bash", "-ec", block.code], env=os.environ | {"PATH": path}, check=True, timeout=300)
    return names

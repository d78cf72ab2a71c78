"""The `unshard` command: arguments and printing only."""

from unshard.cli.main import main

__all__ = ["main"]

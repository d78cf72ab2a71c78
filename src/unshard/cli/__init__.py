"""The `unshard` command: arguments and printing only."""

from unshard.cli.main import as_program, main

__all__ = ["as_program", "main"]

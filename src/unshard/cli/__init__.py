"""The `unshard` command: arguments and printing only."""

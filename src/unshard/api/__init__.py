"""The verbs that work on files, and need no torch."""

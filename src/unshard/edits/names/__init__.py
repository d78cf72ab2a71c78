"""Changing names: wrappers, prefixes, layer numbers, and the user's own choices."""

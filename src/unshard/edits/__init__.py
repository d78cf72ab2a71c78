"""Edits map a catalog to a catalog. None of them reads a tensor."""

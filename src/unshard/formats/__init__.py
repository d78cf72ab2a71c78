"""Checkpoint formats. A reader recognises one and describes it as catalogs; a writer lays a catalog out as files."""

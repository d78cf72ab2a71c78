"""A writer turns a catalog into a `Layout`, which is data. `formats.output` puts that on disk."""

"""A run: what its names mean, the order and lineage of its checkpoints, which is the latest, and which may go."""

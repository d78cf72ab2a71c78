"""A running job as a catalog: what each rank describes, and what rank 0 makes of all descriptions."""

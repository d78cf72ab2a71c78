"""One file per producer. `formats.registry` lists them."""

"""Files on a disk: reading any number of them, and writing them so that a crash leaves the old or the new."""

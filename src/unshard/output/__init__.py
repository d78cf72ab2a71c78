"""Putting a catalog at a destination, all of it or nothing."""

"""From a running job to files, or to a plain model."""

"""From a checkpoint into a running job."""

"""`stream`: whole tensors, one after another, for an inference engine."""

"""unshard inside other trainers. Each module imports its framework, so import only the one you use."""

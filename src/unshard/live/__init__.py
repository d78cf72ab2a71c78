"""Running models: one small adapter per wrapper, the collectives, and the live verbs."""

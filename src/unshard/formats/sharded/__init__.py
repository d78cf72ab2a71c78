"""unshard's own folder."""

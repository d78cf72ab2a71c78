"""Any model of the installed transformers or diffusers. Of the file side, only this folder imports them or torch."""

"""The recipe for any model of the installed transformers. Only this folder of the file side imports it, and torch."""

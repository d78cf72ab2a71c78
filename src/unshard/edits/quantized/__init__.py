"""Quantized weights, which stay as they are, get their scales applied, or are made from plain ones."""

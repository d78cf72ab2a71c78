"""Quantized weights, which either stay as they are or get their scales applied."""

"""Recipes: tables of steps between two layouts of one architecture. docs/recipes.md shows how to write one.

Each leads from a framework's own layout to the one that `save_pretrained` writes, and back. So any layout reaches any
other through that one.
"""

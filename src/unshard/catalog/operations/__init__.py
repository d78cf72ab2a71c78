"""Tensors that are made of other tensors: by moving their elements, or by computing with them."""

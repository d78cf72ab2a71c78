"""Editing whole gradients on the CPU, between the backward pass and the step."""

from unshard.live.gradients.verbs import gradients, map_gradients

__all__ = ["gradients", "map_gradients"]

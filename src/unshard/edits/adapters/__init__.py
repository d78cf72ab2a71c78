"""PEFT's and diffusers' adapters: their names, their settings, and merging them."""

"""Showing a model's activations to the passes that measure them."""

"""Passes by name, pipeline text, and the runner with its hooks."""

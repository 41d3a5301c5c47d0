"""Loading a model for its task, and checking that the checkpoint matches it. `source.py` is the way in."""

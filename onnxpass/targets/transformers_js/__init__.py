"""transformers.js as a target: the ops of its runtime in `consumer.py`, and its folder in `folder.py`."""

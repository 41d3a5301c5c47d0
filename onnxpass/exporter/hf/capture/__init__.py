"""Planning a model's parts, and capturing each as a graph. `all_parts.py` is the way in."""

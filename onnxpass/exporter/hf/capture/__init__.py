"""Planning a model's parts, and capturing each as a graph."""

"""Reading and generating inputs that a model accepts."""

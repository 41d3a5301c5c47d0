"""Putting the new files in place of the old, all at once, without harming another model."""

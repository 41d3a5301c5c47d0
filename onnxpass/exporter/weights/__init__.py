"""Weights that stay on disk, as ranges of a checkpoint or recipes over them, until they are written."""

"""Weights that are not in memory: ranges of files, and recipes over them that are computed tile by tile."""

"""Inlining and splitting a model's functions, and changing their signatures."""

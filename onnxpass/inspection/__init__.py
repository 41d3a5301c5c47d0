"""Summaries and costs of a model, as data."""

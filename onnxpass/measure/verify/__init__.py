"""Deciding whether two models agree."""

"""From a model to bytes: where each tensor goes, and streaming it there."""

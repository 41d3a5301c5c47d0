"""From a file to a model, with every reference checked and the weights left on disk."""

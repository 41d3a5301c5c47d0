"""The modules that a model was exported from: their tree, selecting them, and inferring missing ones."""

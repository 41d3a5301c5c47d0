"""The modules that a model was exported from: scopes, selectors, regions and discovery."""

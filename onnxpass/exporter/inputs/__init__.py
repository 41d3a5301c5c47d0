"""The user's arguments: the example, its names and its dynamic axes."""

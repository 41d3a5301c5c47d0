"""Finding where two models differ, and by how much in each module."""

"""Loading a checkpoint, and checking that it matches its model."""

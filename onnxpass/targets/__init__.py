"""What is known of each program that loads a model."""

"""What is known of each op: its traits, versions, shapes and values."""

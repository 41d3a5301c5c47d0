"""What a pass is: its options, its report, its traits, and the rollback and the proof that it runs under."""

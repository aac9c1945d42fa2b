"""What a run has learned: state trees, checkpoints and derived randomness."""

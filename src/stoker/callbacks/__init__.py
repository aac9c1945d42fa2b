"""Built-in observers of a run."""

"""Detection of objects, as boxes."""

"""Several processes: their groups, what they exchange, and how they are launched."""

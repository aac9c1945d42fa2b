"""From settings to finished runs: planning, building, training and loading."""

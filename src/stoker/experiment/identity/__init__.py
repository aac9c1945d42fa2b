"""What makes a run the same run, from its config, files and live objects."""

"""What makes two runs the same run, and whose code may run."""

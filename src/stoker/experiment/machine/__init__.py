"""The machine that a run is on: its devices, its processes and their settings."""

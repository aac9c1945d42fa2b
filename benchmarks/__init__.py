"""Times Stoker beside its peers and a loop tuned by hand. Run `python -m benchmarks --help`."""

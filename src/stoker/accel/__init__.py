"""Quicker ways to the eager step's result: replays, graphs, compiling, stacks and other kernels."""

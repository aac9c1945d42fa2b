"""Quicker ways to the same gradients: replays, stacks and other kernels."""

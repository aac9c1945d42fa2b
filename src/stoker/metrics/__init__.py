"""Accumulators that stay on the device until they are computed."""

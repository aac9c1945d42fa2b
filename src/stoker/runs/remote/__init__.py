"""Runs in an object store. Commands work on a mirror of it in the cache folder."""

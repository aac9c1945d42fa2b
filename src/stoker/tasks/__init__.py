"""Task families: each turns a config's data section into data, a model and a Task."""

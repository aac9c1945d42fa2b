"""The user's own data, model and Task, named in a config."""

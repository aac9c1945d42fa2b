"""The text task: classes, tags or amounts for texts or pairs, by a model of transformers."""

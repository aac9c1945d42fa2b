"""For exporting a family's models."""

from stoker.tasks.graph import Arrays, ClassGraph, Tensors
from stoker.tasks.picture_contract import made_up_pictures, reading

__all__ = ["Arrays", "ClassGraph", "Tensors", "made_up_pictures", "reading"]

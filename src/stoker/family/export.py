"""For exporting a family's models."""

from stoker.tasks.export import ClassExport, NamedArrays, NamedTensors, made_up_pictures, reading

__all__ = ["ClassExport", "NamedArrays", "NamedTensors", "made_up_pictures", "reading"]

"""For exporting a family's models."""

from stoker.tasks.export import (
    ClassExport,
    Comparisons,
    ExportSpec,
    NamedArrays,
    NamedTensors,
    Predict,
    class_pairs,
    made_up_pictures,
    mean_of,
    reading,
)

__all__ = [
    "ClassExport",
    "Comparisons",
    "ExportSpec",
    "NamedArrays",
    "NamedTensors",
    "Predict",
    "class_pairs",
    "made_up_pictures",
    "mean_of",
    "reading",
]

"""For exporting a family's models."""

from stoker.tasks.export import (
    ClassExport,
    Comparisons,
    ExportSpec,
    NamedArrays,
    NamedTensors,
    Predict,
    Reader,
    TargetExport,
    class_pairs,
    likeliest,
    made_up_pictures,
    mean_of,
    reading,
    tagged,
)

__all__ = [
    "ClassExport",
    "Comparisons",
    "ExportSpec",
    "NamedArrays",
    "NamedTensors",
    "Predict",
    "Reader",
    "TargetExport",
    "class_pairs",
    "likeliest",
    "made_up_pictures",
    "mean_of",
    "reading",
    "tagged",
]

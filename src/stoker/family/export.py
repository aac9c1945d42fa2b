"""For exporting a family's models."""

from stoker.metrics.margins import Errors, Margins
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
    "Errors",
    "ExportSpec",
    "Margins",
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

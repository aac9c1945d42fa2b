"""For a family's data sets, models, task and predictions."""

from stoker.data import transforms
from stoker.data.cached import CachedDataset, Fetch, onto
from stoker.data.resident import Tensors
from stoker.data.transforms import DRAWS, Draws, boxes, each
from stoker.tasks.family import Family, Samples
from stoker.tasks.layers import use_channels_last
from stoker.tasks.targets import Amounts, Classes, amount_columns, class_columns

__all__ = [
    "DRAWS",
    "Amounts",
    "CachedDataset",
    "Classes",
    "Draws",
    "Family",
    "Fetch",
    "Samples",
    "Tensors",
    "amount_columns",
    "boxes",
    "class_columns",
    "each",
    "onto",
    "transforms",
    "use_channels_last",
]

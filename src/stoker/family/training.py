"""For a family's data sets, models, task and predictions."""

from stoker.data import transforms
from stoker.data.batches import (
    Batch,
    Deferred,
    Placement,
    Ragged,
    call,
    has_target,
    inputs_and_target,
    map_leaves,
)
from stoker.data.cached import CachedDataset, Fetch, onto
from stoker.data.huggingface import as_rows, column_of, has_columns, is_arrow, label_names
from stoker.data.loaders import (
    as_tensors,
    count_samples,
    dataset_of,
    has_own_sampler,
    is_stream,
    picks_samples,
)
from stoker.data.order import Shard
from stoker.data.resident import Tensors
from stoker.data.sources import LoaderFactory
from stoker.data.transforms import Draws
from stoker.engine.precision import in_full_precision
from stoker.engine.task import Loss, Task
from stoker.metrics.base import Direction, Metric, RowBuffer
from stoker.state.weights import read_tensors
from stoker.tasks.binding import (
    bind_inputs,
    bind_outputs,
    kept,
    places_among,
    rebound,
    with_outputs,
)
from stoker.tasks.family import Collect, Family, Infer, Options, Records, Samples
from stoker.tasks.labelled import Labelled
from stoker.tasks.layers import use_channels_last
from stoker.tasks.losses import Criterion, build_criterion
from stoker.tasks.outputs import OutputForm
from stoker.tasks.supervised import Regression, Skewed, Supervised, shaped
from stoker.tasks.targets import Amounts, Classes, Tags, amount_columns, class_columns

__all__ = [
    "Amounts",
    "Batch",
    "CachedDataset",
    "Classes",
    "Collect",
    "Criterion",
    "Deferred",
    "Direction",
    "Draws",
    "Family",
    "Fetch",
    "Infer",
    "Labelled",
    "LoaderFactory",
    "Loss",
    "Metric",
    "Options",
    "OutputForm",
    "Placement",
    "Ragged",
    "Records",
    "Regression",
    "RowBuffer",
    "Samples",
    "Shard",
    "Skewed",
    "Supervised",
    "Tags",
    "Task",
    "Tensors",
    "amount_columns",
    "as_rows",
    "as_tensors",
    "bind_inputs",
    "bind_outputs",
    "build_criterion",
    "call",
    "class_columns",
    "column_of",
    "count_samples",
    "dataset_of",
    "has_columns",
    "has_own_sampler",
    "has_target",
    "in_full_precision",
    "inputs_and_target",
    "is_arrow",
    "is_stream",
    "kept",
    "label_names",
    "map_leaves",
    "onto",
    "picks_samples",
    "places_among",
    "read_tensors",
    "rebound",
    "shaped",
    "transforms",
    "use_channels_last",
    "with_outputs",
]

"""What the report asks of a run's family: pictures of its samples, and captions. No torch."""

import io
import logging
from collections.abc import Sequence
from typing import Any

from stoker.config.document import Origin, read_file
from stoker.config.schema import validate
from stoker.errors import DataError, StokerError
from stoker.runs.identity import DIGEST
from stoker.runs.listing import Run
from stoker.tasks.catalog import schema_of
from stoker.tasks.config import FamilyConfig, source_key

_SIDE = 160

log = logging.getLogger(__name__)


def thumbnails(run: Run, split: str, rows: Sequence[int]) -> list[bytes]:
    """A JPEG for each of these rows of a split's predictions, or none at all."""
    try:
        return [_jpeg(pixels) for pixels in _pixels(run, split, rows)]
    except StokerError as error:  # a report is often made away from the data
        log.info("The report shows no images: %s", error)
        return []


def caption(run: Run, split: str) -> str:
    return _schema(run).caption.format(split=split)


def _schema(run: Run) -> type[FamilyConfig]:
    """A task that names code is left alone: a report runs none."""
    return schema_of(str(run.setting.get("task.type"))) or FamilyConfig


def _pixels(run: Run, split: str, rows: Sequence[int]) -> list[Any]:
    schema: Any = _schema(run)
    if schema.previewed is None:
        return []
    if (section := read_file(run.folder.config, Origin("")).child("data")) is None:
        raise DataError(f"{run.folder.config} names no data")
    data = validate(schema.model_fields["data"].annotation, section, saved=True)
    home = split if split in data.sources() else "train"
    source = schema.previewed(data, data.sources()[home], home)
    if run.setting.get(source_key(home)) != DIGEST + source.digest():
        raise DataError(f"{source.title} has changed since {run.name} was trained")
    places = rows if source.rows is None else source.rows.searchsorted(rows).tolist()
    return list(source.thumbnails(places, _SIDE))


def _jpeg(pixels: Any) -> bytes:
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return file.getvalue()

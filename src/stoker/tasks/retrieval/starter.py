"""A first config for retrieval."""

from pathlib import Path

from stoker.tasks.retrieval.discovery import describe, splits_at
from stoker.tasks.retrieval.locators import Locator, PairFiles
from stoker.tasks.retrieval.pairs import PairReader
from stoker.tasks.starters import commented, path_from, scalar

_EXAMPLE = [
    "  train:",
    "    views:",
    commented("      image: features.npz:image", "NPY, NPZ, MAT, HDF5 or CSV"),
    commented("      text: features.npz:text", "a row, or a sequence, for each image"),
]
_NO_LABELS = commented("    # labels: labels.csv:-1", "each pair's class, for class mAP")


def starter(data: Path | None, folder: Path) -> str:
    lines, splits, is_coot = [*_EXAMPLE, _NO_LABELS], {}, False
    if data is not None:
        names = dict.fromkeys(["train", *splits_at(data)])
        splits = {name: PairFiles.model_validate(describe(data.absolute(), name)) for name in names}
        lines = [line for name, files in splits.items() for line in _split(name, files, folder)]
        lines += _findings(splits["train"])
        is_coot = splits["train"].meta is not None
    remarks = {"valid": "picks the weights", "test": "scored once, at the end"}
    lines += [commented(f"  {k}: 0.1", remark) for k, remark in remarks.items() if k not in splits]
    if not is_coot:
        lines.append(commented("  # relevance: class", "any item of the query's class is a hit"))
    return "\n".join(
        [
            "task: retrieval",
            "data:",
            *lines,
            "",
            "# The defaults train a good model. To go further:",
            f"# model: {'{type: coot, width: 384}' if is_coot else '{type: two_tower, dim: 256}'}",
            "# epochs: 30\n",
        ]
    )


def _split(name: str, files: PairFiles, folder: Path) -> list[str]:
    lines = [f"  {name}:"]
    if files.meta is not None:
        lines.append(f"    meta: {path_from(folder, files.meta)}")
        lines += [f"    split: {scalar(files.split)}"] if files.split else []
    lines.append("    views:")
    lines += [f"      {scalar(view)}: {_place(at, folder)}" for view, at in files.views.items()]
    lines += [f"    keys: {_place(at, folder)}" for at in files.keys.values()]
    if files.labels is not None:
        return [*lines, f"    labels: {_place(files.labels, folder)}"]
    return lines if files.meta else [*lines, _NO_LABELS]


def _findings(files: PairFiles) -> list[str]:
    """COOT's features are too large to read for a remark."""
    if files.meta is not None:
        return []
    if len(files.views) < 2:
        return ["  # Add the second view, with a row for each of the first's."]
    reader = PairReader(files, {}, 0, keep=True)
    pairs = reader.pairs()
    views = ", ".join(f"{k}: {each.kind} of {each.width:,}" for k, each in pairs.views.items())
    return [f"  # {line}" for line in (f"{len(pairs):,} pairs. {views}", *reader.notes)]


def _place(locator: Locator, folder: Path) -> str:
    suffix = f":{locator.select}" if locator.select else ""
    return path_from(folder, Path(f"{locator.path}{suffix}"))

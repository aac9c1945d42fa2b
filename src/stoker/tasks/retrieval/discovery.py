"""What a file or folder holds, written as a config would have it. No torch."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.family.config import Origin, commented, path_from, read_file, scalar
from stoker.io.arrays import LazyArray, is_array_file, open_arrays
from stoker.io.folders import visible_files
from stoker.tasks.retrieval.features import are_alike, splits_of
from stoker.tasks.retrieval.locators import Locator, PairFiles, sentence_splits_of
from stoker.tasks.retrieval.pairs import PairReader
from stoker.tasks.retrieval.tables import is_table

Found = dict[str, dict[str, Any]]
"""Locators, by the name of their array or file."""

_SPLIT_WORDS = {
    "train": {"train", "training", "trainset", "tr"},
    "valid": {"valid", "validation", "val", "va", "dev"},
    "test": {"test", "testing", "testset", "te"},
}
_ROLE_WORDS = {
    "labels": {"label", "labels", "class", "classes", "y"},
    "keys": {"key", "keys", "id", "ids"},
}
_FEW = 16  # more arrays than this, all alike, are the items of one view
_EXAMPLE = [
    "  train:",
    "    views:",
    commented("      image: features.npz:image", "NPY, NPZ, MAT, HDF5 or CSV"),
    commented("      text: features.npz:text", "a row, or a sequence, for each image"),
]
_NO_LABELS = commented("    # labels: labels.csv:-1", "each pair's class, for class mAP")


def describe(path: Path, split: str, views: Collection[str] = ()) -> dict[str, Any]:
    """Of several splits, such as I_tr and I_te, this one is taken. `views` are expected."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return dict(read_file(path, Origin("")).plain())
    if meta := _meta_of(path):
        return _coot(meta, split)
    found = _contents(path, views)
    if any(_split_of(name) for name in found):
        found = {name: each for name, each in found.items() if _split_of(name) == split}
    section: dict[str, Any] = {}
    for role, words in _ROLE_WORDS.items():
        named = [name for name in found if name not in views and words & set(_words(name))]
        if len(named) == 1:
            section[role] = found.pop(named[0])
    found = {name: each for name, each in found.items() if not each.pop("is_column", False)}
    named_views = dict(zip(_view_names(list(found), views), found.values(), strict=True))
    known = {name: each for name, each in named_views.items() if name in views}
    if not known and not 0 < len(found) <= 2:
        raise DataError(
            f"cannot tell which are the two views of the {split} data in {path}, among: "
            f"{', '.join(_contents(path, views)) or 'nothing'}. Name each, as in file.mat:I_tr."
        )
    for each in section.values():
        each.pop("is_column", None)
    return {"views": known or named_views} | section


def _splits_at(path: Path) -> list[str]:
    """Which of train, valid and test the names in it speak of."""
    names = splits_of(meta) if (meta := _meta_of(path)) else _contents(path, ())
    return [split for split in _SPLIT_WORDS if split in map(_split_of, names)]


def _contents(path: Path, views: Collection[str]) -> Found:
    if not path.is_dir():
        return dict(_in_file(path, views))
    names = [Path(name) for name in visible_files(path)]
    files = [name for name in names if is_array_file(name) or is_table(path / name)]
    own = [path / name for name in files if len(name.parts) == 1]
    if len(own) > _FEW:
        return {path.name: {"path": str(path)}}
    folders = {name.parts[0] for name in files if len(name.parts) > 1}
    found: Found = {name: {"path": str(path / name)} for name in sorted(folders)}
    for file in own:
        if file.suffix.lower() not in (".txt", ".list") or _role_of(file.stem):
            for name, locator in _in_file(file, views):
                is_plain = "select" not in locator or _split_of(name) or len(own) == 1
                found[name if is_plain else f"{file.stem}/{name}"] = locator
    return found


def _in_file(path: Path, views: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    whole = path.name.partition(".")[0], {"path": str(path)}
    if is_table(path) or len(arrays := open_arrays(path)) == 1:
        names = [] if is_table(path) else [name for name in arrays if name in views]
        yield (names[0], whole[1]) if names else whole
        return
    groups: dict[str, dict[str, LazyArray]] = defaultdict(dict)
    for name, array in arrays.items():
        groups[name.rpartition("/")[0]][name] = array
    for group, members in groups.items():
        if group in views or _are_items(members, views):
            yield (group, {"path": str(path), "select": group}) if group else whole
            continue
        for name, array in members.items():
            sides = sum(side > 1 for side in array.shape)
            is_column = name not in views and (sides < 2 or array.dtype.kind not in "biuf")
            yield name, {"path": str(path), "select": name, "is_column": is_column}


def _are_items(members: dict[str, LazyArray], views: Collection[str]) -> bool:
    names = [name.rpartition("/")[2] for name in members]
    has_roles = len(names) == 2 or any(n in views or _split_of(n) or _role_of(n) for n in names)
    return len(names) > 1 and are_alike(members) and (len(names) > _FEW or not has_roles)


def _view_names(names: list[str], views: Collection[str]) -> list[str]:
    """Without their split, or what they all begin with: mfeat-pix-train is pix."""
    split_words = set().union(*_SPLIT_WORDS.values())
    words = [[word for word in _words(name) if word not in split_words] for name in names]
    shared = len(list(takewhile(lambda each: len({*each}) == 1, zip(*words, strict=False))))
    tidy = ["_".join(each[shared:] or each) for each in words]
    tidy = [name if name.isidentifier() else f"view_{name}" for name in tidy]
    spelled = {view.lower(): view for view in views}
    tidy = [spelled.get(name, name) for name in tidy]
    return tidy if len(set(tidy)) == len(tidy) else [f"view_{n}" for n in range(len(tidy))]


def _meta_of(path: Path) -> Path | None:
    if path.is_dir():
        metas = sorted(path.glob("meta*.json"))
        return _only(metas, "meta files", path) if metas else None
    return path if path.suffix.lower() == ".json" else None


def _coot(meta: Path, split: str) -> dict[str, Any]:
    folder, splits = meta.parent, splits_of(meta)
    features = [file for file in sorted(folder.iterdir()) if file.suffix in (".h5", ".hdf5")]
    texts = [file for file in features if sentence_splits_of(file).is_file()]
    videos = [file for file in features if file not in texts] + sorted(folder.glob("features/*/"))
    views = {
        view: str(_only(files, f"sets of {view} features", folder))
        for view, files in (("video", videos), ("text", texts))
        if files
    }
    wanted = [split, "valid"] if split == "test" else [split]
    names = [name for each in wanted for name in splits if _split_of(name) == each]
    return {"meta": str(meta), "views": views} | ({"split": names[0]} if names else {})


def _only(files: list[Path], what: str, folder: Path) -> Path:
    if len(files) > 1:
        raise DataError(
            f"{folder} has several {what}: {', '.join(file.name for file in files)}. Name the "
            "files, as in {meta: meta_all.json, split: train, views: {video: a.h5, text: b.h5}}"
        )
    return files[0]


def _split_of(name: str) -> str | None:
    return next((split for split, own in _SPLIT_WORDS.items() if own & set(_words(name))), None)


def _role_of(name: str) -> str | None:
    return next((role for role, own in _ROLE_WORDS.items() if own & set(_words(name))), None)


def _words(name: str) -> list[str]:
    """test1 is two words, and view1 one."""
    apart = re.sub(r"(?<![a-z])(train|val|test)(\d)", r"\1_\2", name.lower())
    return re.findall(r"[^\W_]+", apart)


def starter(data: Path | None, folder: Path) -> str:
    lines, splits, is_coot = [*_EXAMPLE, _NO_LABELS], {}, False
    if data is not None:
        names = dict.fromkeys(["train", *_splits_at(data)])
        splits = {name: PairFiles.model_validate(describe(data.absolute(), name)) for name in names}
        lines = [
            line for name, files in splits.items() for line in _split_lines(name, files, folder)
        ]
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


def _split_lines(name: str, files: PairFiles, folder: Path) -> list[str]:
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
    pairs = PairReader(files, {}, 0, keep=True).pairs()
    views = ", ".join(f"{k}: {each.kind} of {each.width:,}" for k, each in pairs.views.items())
    return [f"  # {line}" for line in (f"{len(pairs):,} pairs. {views}", *pairs.notes)]


def _place(locator: Locator, folder: Path) -> str:
    suffix = f":{locator.select}" if locator.select else ""
    return path_from(folder, Path(f"{locator.path}{suffix}"))

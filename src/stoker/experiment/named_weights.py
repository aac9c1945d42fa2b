"""`weights: NAME`: the run that it means now, which the run that starts from it records."""

import os
from pathlib import Path

from stoker.config.document import Node, Origin, from_python
from stoker.config.values import locate
from stoker.errors import ConfigError
from stoker.runs import names
from stoker.runs.folder import RunFolder
from stoker.runs.place import Place
from stoker.runs.selection import runs_root
from stoker.runs.versions import split_version


def with_named_weights(document: Node, root: Path) -> Node:
    """With the folder of the one run that `weights` stands for, if it stands for any."""
    node = document.child("weights")
    if node is None or not (path := _runs_meant(node, root)):
        return document
    try:
        run = names.find_run(path, root)
    except ConfigError as error:
        raise node.origin.error(f"weights: {error}") from None
    return Node(document.value | {"weights": Node(str(run.path), node.origin)}, document.origin)


def check_weights_stay(document: Node, root: Path, trained: set[Path]) -> None:
    """A name would move on to what is being trained, so the same command would never be the same.

    `trained` holds the folders that the command trains in, without their versions.
    """
    node = document.child("weights")
    if node is None or not (path := _runs_meant(node, root)):
        return
    folder = names.find_run(path, root).path
    for home in (folder, folder.parent):
        stem, number = split_version(home.name)
        pinned = f"{stem}@{number}"
        is_path = path == locate(node.value, node.origin.folder) and path.is_relative_to(home)
        is_fixed = is_path or pinned in Path(node.value).parts
        if not is_fixed and home.with_name(stem) in {each.absolute() for each in trained}:
            raise node.origin.error(
                f"weights: {node.value} means the newest version of a run that this command "
                f"trains, and so would change as it goes. Name a version, such as {pinned}, "
                "or train the new run under another name, with a command of its own."
            )


def pinned_weights(weights: str | Path, place: Place | None) -> str:
    """For a Trainer, which must find the same run each time that it reads its settings."""
    document, root = from_python({"weights": weights}, Origin("")), runs_root()
    check_weights_stay(document, root, {place.base} if place else set())
    found = str(with_named_weights(document, root).value["weights"].value)
    if names.holds_runs(Path(found)):
        names.tell_version(weights, Path(found))
    return found


def _runs_meant(node: Node, root: Path) -> Path | None:
    """A file or a folder of weights comes first, then a name, and a model on the hub last."""
    if not isinstance(node.value, str) or node.value.startswith("hf:") or "\0" in node.value:
        return None
    path = locate(node.value, node.origin.folder)
    if os.path.isfile(path) or os.path.isfile(RunFolder(path).weights):  # noqa: PTH113 (Path's raises)
        return None
    if names.holds_runs(path):
        return path
    name = Path(node.value.replace("\\", "/"))
    return None if name.is_absolute() else names.look_up(name, root.absolute())

"""Finds clips and their labels, in files or in memory, and brings them to one shape. No torch."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128

from stoker.errors import DataError, Unreadable
from stoker.family.data import (
    Decodable,
    Earlier,
    Layout,
    Rows,
    UnreadableSamples,
    cached_files,
    cached_rows,
    decoded_blocks,
    file_digests,
    passing_rows,
)
from stoker.io.arrays import (
    LazyArray,
    as_array,
    class_labels,
    is_array_file,
    open_arrays,
    read_array,
    unbundled,
)
from stoker.io.files import digest_text
from stoker.io.folders import left_out, printable, refuse_split_folders, visible_files
from stoker.io.keys import are_codes
from stoker.tasks.skeleton.formats import (
    NAMES,
    PROTOCOLS,
    Axes,
    arranged,
    read_skeleton,
)
from stoker.tasks.skeleton.patterns import LABEL, NTU_SUFFIX, SUBJECT, Pattern

Clip = NDArray[np.float32]


def fitted(clip: Clip, frames: int, bodies: int, fit: str) -> Clip:
    """All zeros, if the clip shows nobody."""
    clip = _liveliest(_without_gaps(clip), bodies)
    filled = np.zeros((frames, bodies, *clip.shape[2:]), np.float32)
    if not (shown := np.any(bodies_in(clip), axis=1)).any():
        return filled
    if fit == "pad":
        # A clip whose first frames are all empty must not be cut down to nothing.
        clip = clip[0 if shown[:frames].any() else shown.argmax() :][:frames]
    elif fit == "loop":
        clip = clip[shown][np.arange(frames) % shown.sum()]
    else:
        clip = _resampled(clip[shown], frames)
    filled[: len(clip), : clip.shape[1]] = clip
    return filled


def bodies_in(clip: Clip) -> NDArray[np.bool_]:
    """Whether each is present: (frame, body)."""
    return np.asarray(clip.any((2, 3)))


def _without_gaps(clip: Clip) -> Clip:
    """A joint that the tracker lost, which is NaN, moves in a line to where it is next seen."""
    lost = np.asarray(~np.isfinite(clip).all(3))
    if not lost.any():
        return clip
    clip = np.where(lost[..., None], 0, clip)
    present = bodies_in(clip)
    known = present[..., None] & ~lost
    middles = clip.sum(2) / np.maximum(known.sum(2), 1)[..., None]
    for body, joint in np.argwhere((lost & present[..., None]).any(0)):
        seen = np.flatnonzero(known[:, body, joint])
        gaps = np.flatnonzero(lost[:, body, joint] & present[:, body])
        if len(seen):
            lines = [np.interp(gaps, seen, values) for values in clip[seen, body, joint].T]
            clip[gaps, body, joint] = np.transpose(lines)
        else:
            clip[gaps, body, joint] = middles[gaps, body]
    return clip


def _liveliest(clip: Clip, count: int) -> Clip:
    """The bodies with the largest sum of the deviations of x, y and z, largest first."""
    if clip.shape[1] == 1:
        return clip
    tracks = [track[track.any((1, 2))] for track in clip.swapaxes(0, 1)]
    spreads = [sum(axis.std() for axis in track.T) if len(track) else -1 for track in tracks]
    return clip[:, np.argsort(np.negative(spreads), kind="stable")[:count]]


def _resampled(clip: Clip, frames: int) -> Clip:
    """Where a body enters or leaves, the nearer frame is taken: a blend would shrink it."""
    times = np.linspace(0, len(clip) - 1, frames)
    before = times.astype(int)
    first, second = clip[before], clip[np.minimum(before + 1, len(clip) - 1)]
    share = (times - before).astype(np.float32)[:, None]
    share = np.where(bodies_in(first) & bodies_in(second), share, share.round())[..., None, None]
    blended: Clip = first + share * (second - first)
    return blended


VERSION = 2
"""Of what `decode` gives, so that the cache never serves an older kind."""

_MOST_ALIKE = 3
_SUSPICIOUS = 0.85  # where this share of the clips fails, the config is more likely at fault


class ClipFormat(NamedTuple):
    """All that decides a clip's row, besides the clip."""

    variable: str | None
    axes: Sequence[str]
    frames: int
    bodies: int
    joints: int
    fit: str
    drop: Sequence[int] = ()


@dataclass(kw_only=True, eq=False)
class Clips(Decodable):
    noun = "clip"
    without_columns = "To split by a column, name it in data.pattern, as in {label}_s{subject}.npy."

    items: Sequence[str] | Sequence[NDArray[Any]]
    """Paths, or arrays."""
    form: ClipFormat | None = None
    """Given once all the splits are open, since their kinds of file decide it together."""
    is_new: bool = False
    by_subject: bool = False
    """Whether splits keep each person's clips together."""

    def __len__(self) -> int:
        return len(self.items)

    @property
    def suffixes(self) -> list[str]:
        return sorted({name[name.rfind(".") :].lower() for name in self.names or ()})

    @cached_property
    def digests(self) -> NDArray[np.uint64] | None:
        """Of each file."""
        paths = [item for item in self.items if isinstance(item, str)]
        return file_digests(paths, self.title) if paths else None

    @cached_property
    def content(self) -> str:
        if self.digests is not None:
            return xxh3_128(self.digests.data).hexdigest()
        digest = xxh3_128()
        for array in self.items:
            assert not isinstance(array, str)
            digest.update(f"{array.shape} {array.dtype}".encode() + array.tobytes())
        return digest.hexdigest()

    @cached_property
    def stored(self) -> Rows:
        """A row for each clip. New data leaves nothing in the cache."""
        assert self.form is not None
        if self.is_new:
            return passing_rows(self._layout(self.form), self._blocks(self.form))
        return self.decoded(self.form)

    def usable(self) -> NDArray[np.int64]:
        """All but the clips that show nobody, which are noted."""
        is_empty = self.hashes() == np.uint64(xxh3_64_intdigest(bytes(self.stored.array[0].nbytes)))
        if is_empty.all():
            raise DataError(f"there is no skeleton in {self.title}")
        if self.names is None and is_empty.any():  # nothing would tell which rows had moved up
            raise DataError(
                f"clip {is_empty.argmax()} has no skeleton: it is empty, or all 0 or NaN"
            )
        empty = list(compress(self.names or (), is_empty))
        notes = left_out(empty, f"in {self.title} with no skeleton")
        self.notes += [note for note in notes if note not in self.notes]  # each fold asks again
        return np.flatnonzero(~is_empty)

    def groups(self) -> NDArray[Any] | None:
        return self.column(SUBJECT) if self.by_subject else None

    def hashes(self) -> NDArray[np.uint64]:
        return self.stored.hashes

    def cached(self, form: ClipFormat) -> Rows:
        kind, layout = f"skeleton {VERSION} {self.suffixes} {form}", self._layout(form)
        if self.digests is None:
            return cached_rows(
                digest_text(kind + self.content), layout, self._blocks(form), "clips"
            )
        return cached_files(kind, self.digests, layout, partial(self._blocks, form), "clips")

    def _layout(self, form: ClipFormat) -> Layout:
        return Layout((len(self), form.frames, form.bodies, form.joints, 3), "float32")

    def _blocks(self, form: ClipFormat, earlier: Earlier | None = None) -> Iterator[NDArray[Any]]:
        one = partial(decode, form=form)
        try:
            yield from decoded_blocks(self.items, one, self._layout(form), self.noun, earlier)
        except UnreadableSamples as error:
            if len(error.faults) < _SUSPICIOUS * len(self):
                raise
            lead = (
                f"{len(error.faults):,} of the {len(self):,} clips of {self.title} cannot be read:"
            )
            lines = [lead, *error.faults[:_MOST_ALIKE]]
            raise DataError("\n  ".join(lines)) from None


def decode(item: str | NDArray[Any], form: ClipFormat) -> Clip:
    if isinstance(item, str) and item.lower().endswith(NTU_SUFFIX):
        clip = read_skeleton(item, form.joints)
    else:
        array = _array_in(item, form.variable) if isinstance(item, str) else item
        clip = arranged(array, form.axes, form.joints, form.drop)
    return fitted(clip, form.frames, form.bodies, form.fit)


def _array_in(path: str, variable: str | None) -> NDArray[Any]:
    try:
        return read_array(Path(path), variable)
    except DataError as error:
        reason = str(error).removeprefix(f"cannot read {path}: ").replace(path, "it")
        advice = ". Set data.variable." if reason.startswith("it needs the name") else ""
        raise Unreadable(reason + advice) from None


Fields = Mapping[str, str]

_KINDS = ".skeleton, .mat, .npy, .npz, .h5, .txt or .csv"


def covered_by(protocol: str, clips: Clips) -> Clips:
    """Less the actions that came after this one of NTU's protocols."""
    most, column, _ = PROTOCOLS[protocol]
    labels: Any = clips.labels
    if column not in clips.columns or not isinstance(labels[0], int):
        raise DataError(
            f"data.protocol: {protocol} needs NTU's names, as in S001C001P001R001A001, and "
            f"{clips.title} has others. Split with `test: {{where: {{{column}: […]}}}}`."
        )
    later = np.array(labels) > most
    which = f"of actions after the {most} that {protocol} covers"
    notes = left_out(np.array(clips.names or labels, object)[later].tolist(), which)
    return _some(clips, np.flatnonzero(~later).tolist(), notes) if notes else clips


@dataclass(frozen=True)
class ClipFinder:
    axes: Axes
    variable: str | None
    split: str
    """Which to take of a file that holds several, as x_train and x_test."""

    def labelled(self, source: Any, pattern: str | None) -> Clips:
        if isinstance(source, tuple) and len(source) == 2 and not _is_path(source[1]):
            source = {"clips": source[0], "labels": source[1]}
        if isinstance(source, Mapping):
            return self._with_columns(source)
        if (bundled := self._bundled(source, labelled=True)) is not None:
            return bundled
        if not _names_files(source):
            raise DataError("the arrays have no labels. Give (clips, labels).")
        return named_clips(source, pattern)

    def unlabelled(self, source: Any, suffixes: Sequence[str] = ()) -> Clips:
        if (bundled := self._bundled(source, labelled=False)) is not None:
            return bundled
        if _names_files(source):
            return clip_files(source, suffixes)
        if not (hasattr(source, "ndim") or isinstance(source, Sequence)):
            raise DataError(f"expected a folder, files or arrays, not a {type(source).__name__}")
        if not (items := self._in_memory(source)):
            raise DataError("there are no clips")
        return Clips(title="the arrays", items=items)

    def _in_memory(self, source: Any) -> list[Any]:
        if hasattr(source, "ndim") and (whole := as_array(source)).dtype != object:
            return list(whole) if self.axes.holds_many(whole.shape) else [whole]
        items = [as_array(each) for each in source]
        are_rows = all(isinstance(each, list) for each in source)  # of one clip, as in JSON
        if are_rows and len(shapes := {item.shape for item in items}) == 1:
            return items if self.axes.holds_many((len(items), *shapes.pop())) else [np.stack(items)]
        return items

    def _bundled(self, source: Any, *, labelled: bool) -> Clips | None:
        """Those of a file that has them all in one array."""
        if not (_is_path(source) and (path := Path(source)).is_file() and is_array_file(path)):
            return None
        arrays = open_arrays(path)
        names = [self.variable, ""] if self.variable else arrays  # an NPY file's has no name
        candidates = [n for n in arrays if n in names and self.axes.holds_many(arrays[n].shape)]
        if not candidates:
            return None
        clips, labels, columns = unbundled(
            arrays, candidates, title=str(path), what="clips", split=self.split, labelled=labelled
        )
        items = [clip for block in clips.blocks() for clip in block]
        if not items:
            raise DataError(f"{path} holds no clips")
        return Clips(title=str(path), items=items, labels=labels, columns=columns)

    def _with_columns(self, source: Mapping[str, Any]) -> Clips:
        if not {"clips", "labels"} <= source.keys():
            raise DataError("expected `clips` and `labels`, and any further columns to split by")
        clips = self.unlabelled(source["clips"])
        labels = class_labels(LazyArray.of(source["labels"]), len(clips), "the data")
        columns = {k: as_array(v) for k, v in source.items() if k not in ("clips", "labels")}
        for name, values in columns.items():
            if values.shape != (len(clips),):
                raise DataError(f"there are {len(clips):,} clips, but {name} is {values.shape}")
        return replace(clips, labels=labels, columns=columns)


def named_clips(source: Any, pattern: str | None) -> Clips:
    """Files, with the labels and columns that their paths give."""
    found = clip_files(source, ())
    assert found.names is not None
    fields, which = _fields(source, found.names, pattern)
    kept = [place for place, each in enumerate(fields) if each]
    if not kept:
        raise DataError(_unlabelled(found, pattern))
    strays = [name for name, each in zip(found.names, fields, strict=True) if not each]
    clips = _some(found, kept, left_out(strays, f"in {found.title} {which}"))
    columns = {name: _typed(name, [fields[n][name] for n in kept]) for name in fields[kept[0]]}
    arrays = {name: np.array(values, object) for name, values in columns.items()}
    return replace(clips, labels=columns[LABEL], columns=arrays)


def clip_files(source: Any, suffixes: Sequence[str]) -> Clips:
    """In a folder, files with these `suffixes` are preferred to other arrays."""
    if _is_path(source) and Path(source).is_dir():
        return _in_folder(Path(source), suffixes)
    paths = [os.fspath(item) for item in ([source] if _is_path(source) else source)]
    for path in paths:
        if not Path(path).is_file():
            raise DataError(f"{path} does not exist")
        if not _is_clip(path):
            raise DataError(f"cannot tell what {path} is. A clip is a {_KINDS} file.")
    title = paths[0] if _is_path(source) else "the files"
    return Clips(title=title, items=paths, names=list(map(printable, paths)))


def _in_folder(root: Path, suffixes: Sequence[str]) -> Clips:
    found = visible_files(root)
    names = [name for name in found if name.lower().endswith(tuple(suffixes) or NTU_SUFFIX)]
    names = names or list(filter(_is_clip, found))
    if not names:
        other = f" It holds {found[0]} and the like." if found else ""
        raise DataError(f"{root} holds no clips ({_KINDS}).{other}")
    notes = left_out(sorted({*found} - {*names}), f"in {root} of other kinds")
    paths, shown = [f"{root}{os.sep}{name}" for name in names], list(map(printable, names))
    return Clips(title=str(root), items=paths, names=shown, notes=notes)


def _fields(source: Any, names: Sequence[str], pattern: str | None) -> tuple[list[Fields], str]:
    """What each file's name says, if anything, and a phrase for those that say nothing."""
    is_folder = _is_path(source) and Path(source).is_dir()
    paths = names if is_folder else [Path(name).absolute().as_posix() for name in names]
    naming = NAMES if pattern is None else Pattern(pattern)
    fields: list[Fields] = [naming.fields(path) or {} for path in paths]
    if pattern is not None or any(fields) or not is_folder:
        return fields, f"that do not match {pattern}" if pattern else "without NTU's names"
    refuse_split_folders(Path(source))
    folders = [unicodedata.normalize("NFC", name).partition("/") for name in names]
    return [{LABEL: top} if rest else {} for top, _, rest in folders], "outside class folders"


def _some(clips: Clips, places: Sequence[int], notes: list[str]) -> Clips:
    def of(values: Any) -> Any:
        return None if values is None else [values[place] for place in places]

    if not places:
        raise DataError(f"no clip of {clips.title} is left. {' '.join(notes)}")
    columns = {name: clips.column(name)[places] for name in clips.columns}
    parts = {key: of(getattr(clips, key)) for key in ("items", "names", "labels")}
    return replace(clips, **parts, columns=columns, notes=clips.notes + notes)


def _unlabelled(found: Clips, pattern: str | None) -> str:
    example = repr((found.names or [""])[0])
    if pattern is not None:
        return f"no file of {found.title} matches {pattern!r}. One is called {example}."
    return (
        f"the clips of {found.title}, such as {example}, have no labels. Put each class in a "
        'folder of its own, or set data.pattern, as in "a{label}_s{subject}.mat".'
    )


def _typed(name: str, values: list[str]) -> list[Any]:
    """Classes such as 0117 and 117 stay apart. In other columns, 01 is a way to type 1."""
    are_numbers = all(map(str.isdecimal, values)) and not (name == LABEL and are_codes(values))
    return list(map(int, values)) if are_numbers else values


def _is_clip(name: str) -> bool:
    return name.lower().endswith(NTU_SUFFIX) or is_array_file(Path(name))


def _names_files(source: Any) -> bool:
    is_list = isinstance(source, Sequence) or getattr(source, "ndim", None) == 1
    return _is_path(source) or (is_list and len(source) > 0 and all(map(_is_path, source)))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)

"""What run.json holds, checked where it is read, so that nothing after need doubt it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_NUMBER = (int, float)
_LARGEST = 2**63
_NO_PATH = re.compile(r"\x00|[^/\\]{256}|^.{4096}")
_PATHS = ("code.", "directory", "member", "parent.directory", "planned.")


@dataclass(frozen=True)
class _Entries:
    """An object. Keys that are not named here may hold anything, as a later Stoker's do."""

    always: dict[str, Any]
    to_open: dict[str, Any]
    """What listing a run can do without, but not predicting with it or continuing it."""
    optional: dict[str, Any]


# A shape is a type, None, a tuple of alternatives, [each item], {str: each value}, or _Entries.
_CODE = {"root": str, "paths": [str], "modules": {str: str}, "assets": [str]}
_PARENT = {"directory": str, "step": int, "checksum": (str, None)}
_AUTO = {
    "threads": int,
    "compile": bool,
    "pure": bool,
    "stack": _Entries({}, {"members": [str], "seed": int}, {}),
}
_RECORD = _Entries(
    always={"format": int, "status": str, "identity": {str: str}},
    to_open={
        "error": (str, None),
        "steps": int,
        "best_step": (int, None),
        "stopped_by": (str, None),
        "metrics": {str: {str: (*_NUMBER, None)}},
        "seconds": _NUMBER,
        "exact": bool,
        "inexact_because": [str],
        "auto": _Entries({}, {}, _AUTO),
        "member": (str, None),
        "parent": (_Entries({}, _PARENT, {}), None),
        "callbacks": str,
        "code": (_Entries({}, _CODE, {}), None),
    },
    optional={
        "started": str,
        "owner": _Entries({"pid": int, "host": str, "user": str}, {}, {}),
        "git_commit": (str, None),
        "live_weights": (dict, None),
        "start": (str, None),
        "reads": {str: str},
        "hub": {str: str},
        "left": ({str: str}, None),
        "doubt": (str, None),
        "directory": str,
        "total_steps": int,
        "steps_per_epoch": (int, None),
        "versions": dict,
        "hardware": dict,
        "parameters": int,
        "samples": {str: (int, None)},
        "directions": {str: (str, None)},
        "planned": [str],
        "monitor": (_Entries({}, {}, {"metric": str, "mode": str}), None),
        "checksums": {str: str},
    },
)


def fault_in(record: Any, *, to_open: bool) -> str | None:
    return next(_faults(record, _RECORD, "", to_open), None)


def _faults(value: Any, shape: Any, key: str, to_open: bool) -> Iterator[str]:
    shapes = shape if isinstance(shape, tuple) else (shape,)
    fitting = [each for each in shapes if type(value) is _type_of(each)]
    name, inside = f"`{key}`" if key else "it", f"{key}." if key else ""
    match fitting:
        case []:
            yield f"{name} cannot be {value!r:.40}"
        case [_Entries() as entries]:
            for needed in entries.always | (entries.to_open if to_open else {}):
                if needed not in value:
                    yield f"`{inside}{needed}` is missing"
            for own, each in (entries.always | entries.to_open | entries.optional).items():
                if own in value:
                    yield from _faults(value[own], each, inside + own, to_open)
        case [list([each])]:
            for place, item in enumerate(value):
                yield from _faults(item, each, f"{inside}{place}", to_open)
        case [dict() as each]:
            for own, item in value.items():
                yield from _faults(item, each[str], inside + own, to_open)
        case _ if type(value) is int and abs(value) > _LARGEST and not key.endswith("seed"):
            yield f"{name} is too large"
        case _ if type(value) is str and key.startswith(_PATHS) and _NO_PATH.search(value):
            yield f"{name} is not a path"


def _type_of(shape: Any) -> type:
    if isinstance(shape, _Entries):
        return dict
    return shape if isinstance(shape, type) else type(shape)

"""Models of transformers, from the hub or a folder, without running any of their code. No torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoker.errors import ConfigError


def commit_of(downloaded: Path) -> str | None:
    """The hub's cache keeps each commit's files in a folder of that name."""
    return downloaded.parent.name if re.fullmatch("[0-9a-f]{40}", downloaded.parent.name) else None


def without_code(config: Any) -> Any:
    """A config, or its backbone's, can name classes and kernels for transformers to fetch."""
    from transformers import PreTrainedConfig

    vars(config).pop("auto_map", None)
    if "/" in str(config._attn_implementation):
        config._attn_implementation = None
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            without_code(part)
    return config


def load_pretrained(kind: Any, name: str | Path, config: Any, **more: Any) -> tuple[Any, list[str]]:
    """One of transformers' auto classes, and the keys of its weights that start afresh."""
    network, loading = kind.from_pretrained(
        name,
        config=without_code(config),
        trust_remote_code=False,
        dtype="float32",
        use_kernels=False,  # on a GPU it would fetch code from the hub, and swap it in mid-run
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **more,
    )
    reshaped = (key for key, *_ in loading["mismatched_keys"])
    return network.train(), sorted({*loading["missing_keys"], *reshaped})


@contextmanager
def loading_from(name: str | Path, what: str) -> Iterator[None]:
    """Without transformers' own table of the weights that do not fit, which reads as a failure."""
    from transformers import logging as voice

    verbosity, had_bar = voice.get_verbosity(), voice.is_progress_bar_enabled()
    voice.set_verbosity_error()
    voice.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub's client has errors of many unrelated classes
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ConfigError(f"model: cannot load {name} as {what}: {reason}") from None
    finally:
        voice.set_verbosity(verbosity)
        if had_bar:
            voice.enable_progress_bar()

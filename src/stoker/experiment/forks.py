"""What may change when a run is resumed on purpose."""

from collections.abc import Mapping

from stoker.errors import ConfigError

_FIXED = {
    "batch_size": "the step would no longer say which samples have been seen",
    "drop_last": "the step would no longer say which samples have been seen",
    "data": "samples that were trained on could end up held out",
    "weights": "the checkpoint's weights would replace them",
}


def check_forkable(changes: Mapping[str, str]) -> None:
    """`changes` holds a phrase for each dotted key."""
    for key, phrase in changes.items():
        if (reason := _FIXED.get(key.partition(".")[0])) and not key.endswith(".py"):
            raise ConfigError(
                f"cannot resume with this change ({phrase}): {reason}. "
                "Train a new run that starts from this one's `weights`."
            )

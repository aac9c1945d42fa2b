"""The keys that may be left to `auto`, once they are decided."""

from dataclasses import dataclass
from typing import Literal, Self

from stoker.config.schema import TrainingConfig


@dataclass(frozen=True)
class Resolved:
    epochs: int | None
    """None where `steps` gives the length."""
    batch_size: int | None
    """None where the data comes in whole batches."""
    eval_batch_size: int
    shuffle: bool
    drop_last: bool
    precision: Literal["fp32", "bf16", "fp16"]
    workers: int
    threads: int

    @classmethod
    def of(cls, config: TrainingConfig) -> Self:
        """Of a config that `resolve` has been over. What is still open there does not apply."""
        assert config.precision != "auto"
        return cls(
            config.epochs if isinstance(config.epochs, int) else None,
            config.batch_size if isinstance(config.batch_size, int) else None,
            int(config.eval_batch_size),
            config.shuffle is True,
            config.drop_last is True,
            config.precision,
            int(config.workers),
            int(config.threads),
        )

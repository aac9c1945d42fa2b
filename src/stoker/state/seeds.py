"""Seeds derived from the run's seed, so that no generator ever has to be saved."""

from xxhash import xxh3_64_intdigest


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    """A 64-bit seed for one purpose at one position, such as a step or an epoch and a sample.

    It is a hash, not a sum, so that neighbouring seeds share nothing. The text that is hashed
    decides every result and must never change.
    """
    return xxh3_64_intdigest(f"{seed}/{purpose}/{position}".encode())

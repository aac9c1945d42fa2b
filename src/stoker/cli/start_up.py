"""Shortens the start and the end of a command that needs torch."""

import gc
import sys
from importlib import import_module


def import_heavy(module: str) -> None:
    """These imports make a million lasting objects, which the collector would walk over and over,
    and once more at exit. That is a quarter of the time of a small prediction."""
    if "torch" in sys.modules:  # called from a program, whose collector is its own affair
        return
    gc.disable()
    try:
        import_module(module)
        gc.freeze()
    finally:
        gc.enable()

"""The libraries that a run's bits depend on."""

import platform

import numpy as np
import torch

import stoker


def versions() -> dict[str, str]:
    libraries = {"stoker": stoker, "torch": torch, "numpy": np}
    found = {name: str(module.__version__) for name, module in libraries.items()}
    return found | {"python": platform.python_version()}

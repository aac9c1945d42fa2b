"""Builds and loads a stand-in for NVIDIA's driver. That must happen before torch is imported."""

import ctypes
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

NAME = "libcuda.so.1"


def load():
    """Returns what stands in the way, if anything does."""
    assert "torch" not in sys.modules
    if not Path(find_spec("torch").origin).with_name("lib").joinpath("libtorch_cuda.so").exists():
        return "this is not a CUDA build of torch for Linux"
    if not (compiler := shutil.which("cc") or shutil.which("gcc")):
        return "there is no C compiler"
    source = Path(__file__).with_suffix(".c")
    with TemporaryDirectory() as folder:
        library = f"{folder}/{NAME}"
        options = ["-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{NAME}"]
        subprocess.run([compiler, *options, source, "-o", library], check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    return None


def show_devices(count):
    ctypes.c_int.in_dll(ctypes.CDLL(NAME), "emulated_devices").value = count

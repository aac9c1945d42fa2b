"""Carries pytest's `--start-method` into the processes that a test starts."""

import multiprocessing
import os

if method := os.environ.get("START_METHOD"):
    multiprocessing.set_start_method(method)

"""The family of examples/sounds, and tones for it to tell apart."""

import shutil
import wave
from pathlib import Path

import numpy as np
import pandas as pd
from support import ROOT

RATE = 2000


def write_examples(folder="."):
    for file in (ROOT / "examples/sounds").glob("*.*"):
        shutil.copy(file, folder)


def write_tone(path, hertz, seed=0):
    noise = np.random.default_rng(seed).normal(0, 300, RATE // 2)
    samples = 8000 * np.sin(2 * np.pi * hertz * np.arange(RATE // 2) / RATE) + noise
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())


def write_clips():
    """`clips` has 15 low and 15 high tones, which pitch.csv lists. `new` has two of each."""
    rows = []
    for number in range(30):
        name, hertz = ("low", 200 + number) if number % 2 else ("high", 700 + number)
        write_tone(file := f"clips/{name}/{number}.wav", hertz, number)
        rows.append({"file": file, "hertz": hertz, "room": f"room {number % 5}"})
    pd.DataFrame(rows).to_csv("pitch.csv", index=False)
    for number, hertz in enumerate([210, 710, 220, 720]):
        write_tone(f"new/{number}.wav", hertz, 100 + number)

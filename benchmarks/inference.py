"""Times predict, evaluate and extract on a table: python -m benchmarks.inference [ROWS] [MODEL]"""

import contextlib
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd

import stoker


def table(rows):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 10)).round(4)).add_prefix("x")
    frame["town"] = random.choice(["north", "south", "east", "west", "coast"], rows)
    return frame.assign(id=np.arange(rows), y=frame["x0"] * frame["x1"])


def timed(title, function, *arguments, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    print(f"{title:<48} {np.median(times):8.4f} s", flush=True)


def command(line):
    words = [sys.executable, "-m", "stoker", "-q", *line.split()]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)


def main(rows="1000000", model="ensemble"):
    many = table(int(rows))
    many.to_csv("many.csv", index=False)
    many[:1].to_csv("one.csv", index=False)
    many[:100_000].to_csv("some.csv", index=False)
    data = {"train": many[:5000], "target": "y", "id": "id"}
    config = {"task": "tabular", "data": data, "model": model, "epochs": 1}
    stoker.train(config, verbose=0)[0].directory.rename("run")
    trained = stoker.load("run")
    timed("load", stoker.load, "run", repeats=5)
    timed("predict(one row)", trained.predict, many[:1], repeats=100)
    timed("predict(many rows)", trained.predict, many)
    timed("evaluate(many rows)", trained.evaluate, many)
    timed("extract(100,000 rows)", trained.extract, many[:100_000])
    for line in (
        "predict run one.csv",
        "predict run many.csv -o out.csv",
        "predict run many.csv -o out.json",
        "evaluate run many.csv",
        "extract run some.csv -o out.npz",
        "export run -o model.onnx",
    ):
        timed(f"stoker {line}", command, line)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(*sys.argv[1:])

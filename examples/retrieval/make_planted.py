"""Writes made-up videos and paragraphs in COOT's format, into the folder `planted`.

Each clip and its sentence share a hidden vector, which each view shows through a mixing of its
own, under noise. Between the clips lie frames that belong to no sentence.
"""

import json
from pathlib import Path

import h5py
import numpy as np

HIDDEN = 12


def write(folder: Path, counts: dict[str, int], frame_size: int = 64, token_size: int = 96) -> None:
    random = np.random.default_rng(0)
    seen, said = (random.normal(size=(HIDDEN, size)) for size in (frame_size, token_size))

    def steps(hidden: np.ndarray, mixing: np.ndarray, count: int) -> np.ndarray:
        return ((hidden + 0.7 * random.normal(size=(count, HIDDEN))) @ mixing).astype(np.float32)

    folder.mkdir(exist_ok=True)
    meta, sentence_splits = {}, {}
    splits = [split for split, count in counts.items() for _ in range(count)]
    with h5py.File(folder / "video.h5", "w") as videos, h5py.File(folder / "text.h5", "w") as texts:
        for number, split in enumerate(splits):
            frames, tokens, segments = [], [], []
            for hidden in random.normal(size=(random.integers(2, 6), HIDDEN)):
                frames.append(steps(np.zeros(HIDDEN), seen, random.integers(3)))
                start = sum(map(len, frames))
                frames.append(steps(hidden, seen, random.integers(4, 14)))
                tokens.append(steps(hidden, said, random.integers(3, 10)))
                stop = start + len(frames[-1])
                segments.append({"start_sec": start / 2, "stop_sec": stop / 2, "text": "…"})
            key, video = f"{number:011d}_{split}", f"{number:011d}"
            videos[video], texts[key] = np.concatenate(frames), np.concatenate(tokens)
            sentence_splits[key] = [len(sentence) for sentence in tokens]
            entry = {"split": split, "data_key": video, "duration_sec": stop / 2}
            meta[key] = entry | {"segments": segments}
    (folder / "meta_all.json").write_text(json.dumps(meta))
    (folder / "text_sentence_splits.json").write_text(json.dumps(sentence_splits))


if __name__ == "__main__":
    write(Path(__file__).with_name("planted"), {"train": 1000, "val": 200, "test": 500})

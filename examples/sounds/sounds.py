"""A family that classifies sound clips in class folders, such as clips/dog/1.wav."""

import wave
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import nn

import stoker
from stoker.family.config import Count, Positive, SplitData
from stoker.family.data import Files
from stoker.family.training import Classes, Tensors


class SoundData(SplitData):
    """The keys under `data`, besides train, valid, test and split_seed."""

    seconds: Positive = 1.0
    window: Count = 256


@dataclass
class Levels:
    """What is learned from the training clips. It is saved with the run, as JSON."""

    rate: int
    mean: list[float]
    deviation: list[float]


def read_wav(path):
    """The samples, from -1 to 1, and how many there are to a second."""
    try:
        with wave.open(str(path)) as file:
            form, frames = file.getparams(), file.readframes(file.getnframes())
    except (wave.Error, EOFError, OSError) as error:
        raise stoker.DataError(f"cannot read {path}: {error}") from None
    if form.sampwidth != 2:
        raise stoker.DataError(f"{path} is not 16-bit. Convert it.")
    return np.frombuffer(frames, "<i2").reshape(-1, form.nchannels).mean(1) / 2**15, form.framerate


def spectrograms(part, data, rate):
    """(clips, frequencies, time), of clips that are cut or padded to one length."""
    clips = np.zeros((len(part), round(data.seconds * rate)), np.float32)
    for clip, path in zip(clips, part.take(part.source.paths), strict=True):
        samples, own_rate = read_wav(path)
        if own_rate != rate:
            raise stoker.DataError(f"{path} has {own_rate} samples a second, and not {rate}")
        clip[: len(samples)] = samples[: len(clip)]
    window = torch.hann_window(data.window)
    spectra = torch.stft(torch.from_numpy(clips), data.window, window=window, return_complex=True)
    return (spectra.abs() + 1e-4).log()


class SoundNet(nn.Sequential):
    def __init__(self, in_channels, out_features, width=32):
        super().__init__(
            nn.Conv1d(in_channels, width, 5, padding=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(width, out_features),
        )


class Sounds(stoker.Family):
    Data = SoundData
    Target = Classes
    State = Levels
    models: ClassVar = {"cnn": SoundNet}

    @classmethod
    def open(cls, data, source, split, labelled):
        return Files.in_folder(source, ".wav", labelled=labelled)

    @classmethod
    def fit(cls, data, train):
        _, rate = read_wav(train.take(train.source.paths)[0])
        spectra = spectrograms(train, data, rate)
        return Levels(rate, spectra.mean((0, 2)).tolist(), spectra.std((0, 2)).tolist())

    def dataset(self, part):
        mean, deviation = torch.tensor([self.state.mean, self.state.deviation])[:, :, None]
        inputs = (spectrograms(part, self.data, self.state.rate) - mean) / (deviation + 1e-3)
        if part.targets is None:
            return Tensors((inputs,))
        return Tensors((inputs, torch.from_numpy(part.targets)))

    def facts(self, config):
        return super().facts(config) | {"in_channels": len(self.state.mean)}

    def defaults(self, config):
        return {"epochs": 20, "batch_size": 16}

"""The manual's field for audio, and what a user would write around it. Workers import this file."""

import wave
from pathlib import Path

import numpy as np
import torch

import stoker
from stoker import fields


class Audio(fields.Field):
    """16-bit WAV files, as clips of one length: a random one in training, and else the middle."""

    def __init__(self, files, length=16_000):
        super().__init__(files)
        self.length = length

    def read(self, file):
        with wave.open(str(file)) as sound:
            frames = np.frombuffer(sound.readframes(sound.getnframes()), "<i2")
            return frames.reshape(-1, sound.getnchannels())

    def batch(self, values, rng):
        clips = np.zeros((len(values), self.length), np.float32)
        for clip, frames in zip(clips, values, strict=True):
            spare = max(0, len(frames) - self.length)
            start = rng.integers(spare + 1) if self.training else spare // 2
            part = frames[start : start + self.length]
            clip[: len(part)] = part.mean(axis=1) / 32768
        return torch.from_numpy(clips)


def sounds(folder, length=16_000):
    files = sorted(Path(folder).glob("*/*.wav"))
    labels = [file.parent.name for file in files]
    return stoker.Samples(input=Audio(files, length), label=fields.Classes(labels))

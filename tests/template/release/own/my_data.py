"""A user's Dataset, crop and sampler, written from the manual of the first release."""

from dataclasses import dataclass

import numpy as np
import torch

from stoker.images.crops import Crop


class Spectra(torch.utils.data.Dataset):
    classes = ("0", "1")

    def __init__(self, folder):
        with np.load(f"{folder}/classes.npz") as arrays:
            self.values, self.targets = arrays["x"], arrays["y"]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, item):
        return torch.from_numpy(self.values[item]), int(self.targets[item])


@dataclass(frozen=True)
class Corner(Crop):
    def boxes(self, shapes, rng):
        return np.hstack([np.zeros_like(shapes), shapes - rng.integers(4, size=shapes.shape)])


class Backwards:
    def count(self, labels):
        return len(labels)

    def order(self, labels, epoch, rng):
        return np.arange(len(labels))[::-1].copy()

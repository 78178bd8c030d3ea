"""An example of a custom Dataset.

Worker processes import this file, so it avoids the slow import of Lightning.
"""

import math

import numpy as np
import torch
from torch.utils.data import Dataset


class Projectiles(Dataset):
    """A regression Dataset that maps a throw's speed, angle and height to its range in metres."""

    sample_note = "This run uses generated throws, as an example. For your data, pass data=custom."

    def __init__(self, count: int, seed: int) -> None:
        self.throws = np.random.default_rng(seed).uniform((2, 0, 0), (12, 1.5, 2), (count, 3))

    def __len__(self) -> int:
        return len(self.throws)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        speed, angle, height = self.throws[row].tolist()
        forward, up = speed * math.cos(angle), speed * math.sin(angle)
        seconds = (up + math.sqrt(up**2 + 2 * 9.81 * height)) / 9.81
        return torch.tensor([speed, angle, height]), torch.tensor([forward * seconds])

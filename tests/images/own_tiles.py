"""The ways in which people keep albumentations in a Dataset. Spawned workers import this file."""

from functools import partial

import albumentations
import numpy as np
import torch

TILE = np.random.default_rng(0).integers(0, 255, (16, 16, 3), np.uint8)


def rotation():
    return albumentations.Compose([albumentations.Affine(rotate=(-40, 40), p=1)], seed=137)


GLOBAL = rotation()


class Attribute(torch.utils.data.Dataset):
    classes = ("a", "b")
    suits_threads = True  # It does draw from no global generator.

    def __init__(self):
        self.change = rotation()

    def __len__(self):
        return 8

    def __getitem__(self, item):
        return self.change(image=TILE)["image"], item % 2


class Global(Attribute):
    def __init__(self):
        pass

    def change(self, image):
        return GLOBAL(image=image)


class Wrapped(Attribute):
    def __init__(self):
        self.steps = {"train": [partial(albumentations.GaussNoise(p=1))]}

    def change(self, image):
        return self.steps["train"][0](image=image)


def subset():
    return torch.utils.data.Subset(Attribute(), range(8))


class Lazy(Attribute):
    def __init__(self):
        self.made = None

    def change(self, image):
        self.made = self.made or rotation()
        return self.made(image=image)

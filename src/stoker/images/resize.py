"""Resize one image of HWC bytes."""

import numpy as np
import torch

from stoker.images.compiled.one_pass import Located, make_batch


def resize_into(image: np.ndarray, out: np.ndarray) -> None:
    """Resize an image into `out` as the crops do, with antialiasing if it shrinks much."""
    out[:] = make_batch(Located.of([image]), (out.shape[0], out.shape[1]))[0].transpose(1, 2, 0)


def antialiased(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """The filter of torchvision and Pillow. torch's is four times as fast as Pillow's, or as
    OpenCV's averaging of areas, provided that the pixels are packed."""
    packed = torch.from_numpy(np.require(image, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(
        packed, (height, width), mode="bilinear", antialias=True
    )
    return resized[0].permute(1, 2, 0).numpy()

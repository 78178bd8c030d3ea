"""Resize HWC bytes, by the quickest way that does not alias."""

import cv2
import numpy as np
import torch

# Bilinear reads 2 x 2 pixels, so it aliases once it shrinks by much more than this.
PLAIN_UP_TO = 1.25


def resize_into(image: np.ndarray, out: np.ndarray) -> None:
    """Resize an image into `out`, with antialiasing where it shrinks."""
    height, width = out.shape[:2]
    if image.shape[0] > PLAIN_UP_TO * height or image.shape[1] > PLAIN_UP_TO * width:
        out[:] = antialiased(image, height, width)
    else:
        cv2.resize(image, (width, height), dst=out, interpolation=cv2.INTER_LINEAR)


def antialiased(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """The filter of torchvision and Pillow. torch's is four times as fast as Pillow's, or as
    OpenCV's averaging of areas, provided that the pixels are packed."""
    packed = torch.from_numpy(np.require(image, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(
        packed, (height, width), mode="bilinear", antialias=True
    )
    return resized[0].permute(1, 2, 0).numpy()

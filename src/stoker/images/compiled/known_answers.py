"""Check freshly compiled code against NumPy, as a compiler may be wrong about a new CPU."""

from types import SimpleNamespace

import numpy as np


def gives_known_answers(kernel: SimpleNamespace) -> bool:
    """Return True if the kernel crops, resizes, mirrors and normalises a test image correctly.

    The image is a ramp in each channel. Any correct resize of a ramp is a ramp too, so the answer
    is a formula, apart from the outermost pixels.
    """
    slopes, side = np.array([[2.0, 0.0], [0.0, 2.0], [1.0, 1.0]]), 40
    image = np.ascontiguousarray(np.dstack([*np.mgrid[:100, :120]]) @ slopes.T, np.uint8)
    # A plain copy, a mild reduction, an antialiased one and an enlargement.
    windows = np.array(
        [
            [5, 7, side, side, 0, 0, 0],
            [3, 2, 45, 47, 1, 0, 0],
            [0, 0, 100, 120, 0, 0, 0],
            [50, 60, 21, 30, 1, 0, 0],
        ],
        np.int64,
    )
    table = np.tile(np.array([image.ctypes.data, *image.shape[:2]], np.int64), (len(windows), 1))
    expected = []
    for top, left, height, width, is_mirrored, _, _ in windows:
        centres = (np.dstack([*np.mgrid[:side, :side]]) + 0.5) / side
        ramp = (centres * [height, width] + [top - 0.5, left - 0.5]) @ slopes.T
        expected.append(ramp[:, ::-1] if is_mirrored else ramp)

    scale_and_shift = np.array([[0.5, 0.25, 2.0], [-1.0, 0.0, 3.0]], np.float32)
    room = np.empty(1 << 22, np.uint8)
    for form in range(3):
        out = np.zeros((len(windows), side, side, 3), np.float32 if form else np.uint8)
        addresses = table.ctypes.data, windows.ctypes.data, 0, scale_and_shift.ctypes.data
        sizes = len(windows), side, side, form, 0
        if kernel.make_batch(*sizes, *addresses, out.ctypes.data, room.ctypes.data, len(room)):
            return False
        # The third form has each channel as a plane.
        made = out.reshape(-1, 3, side, side).transpose(0, 2, 3, 1) if form == 2 else out
        levels = (made - scale_and_shift[1]) / scale_and_shift[0] if form else made
        if not (np.abs(levels - np.array(expected))[:, 2:-2, 2:-2] <= 1.5).all():
            return False
    return True

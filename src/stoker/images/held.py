"""`data.cache=device`, which keeps images on the model's device and makes a batch by indexing.

The deterministic start of the augmentation runs once, on the kernel. The random remainder may only
shift and flip the images. That is a single `Op.MOVE`, which gives the same pixels on any device.
"""

import numpy as np
import torch
from torch.nn.functional import pad

from stoker.images.augment import Augment, Transform
from stoker.images.compiled.calls import ImagePointers, Output
from stoker.images.compiled.instructions import Border, Draw, Op
from stoker.images.pixels import Pixels
from stoker.images.rules import NOTHING, Rule, program_of, sequence
from stoker.samples.batch import uploaded


def why_not_held(transform: Transform) -> str | None:
    """Return the cause and the fix if the device cannot apply this transform, or else None."""
    if (rule := transform.rule()) and _divided(rule):
        return None
    return (
        f"the device cannot make the same pixels as {type(transform).__name__}. "
        "Pass augment=cifar, none or on_device."
    )


def _divided(root: Rule) -> tuple[Rule, Rule, int] | None:
    """Split a rule into its deterministic start and the rest, and return the largest shift too.

    Both parts keep the shape of the rule tree, so that the rest uses the same random numbers as it
    would in the whole rule. The result is None if the rest does more than shift and flip.
    """
    fixed, rest = list[Rule](), list[Rule]()

    def parts(rule: Rule) -> tuple[Rule, Rule]:
        if rule.draw == Draw.SEQUENCE and rule.fields.get("chance", 1) == 1:
            pairs = [*map(parts, rule.children)]
            return sequence(*(pair[0] for pair in pairs)), sequence(*(pair[1] for pair in pairs))
        is_fixed = not rest and not rule.is_random
        (fixed if is_fixed else rest).append(rule)
        return (rule, NOTHING) if is_fixed else (NOTHING, rule)

    start, moves = parts(root)
    crops = [rule for rule in rest if rule.draw == Draw.RANDOM_CROP]
    flips = [rule for rule in rest if rule.draw == Draw.TURN and np.max(rule.amounts) < 4]
    fields = crops[0].fields if crops else {}
    is_black = (
        not np.any(fields.get("fill", 0)) and fields.get("border", Border.FILL) == Border.FILL
    )
    has_one_size = any(
        (rule.fields.get("height") and not rule.fields.get("style"))
        or rule.draw == Draw.CENTER_CROP
        for rule in fixed
    )
    if (
        len(crops) > 1
        or len(crops + flips) < len(rest)
        or not is_black
        or fields.get("padding")
        or not has_one_size
    ):
        return None
    return start, moves, int(np.max(crops[0].amounts)) if crops else 0


class HeldImages:
    """Images on the device as NHWC `uint8`, with a black margin for random shifts."""

    def __init__(
        self,
        pixels: Pixels,
        rows: np.ndarray,
        augment: Augment,
        transform: Transform,
        training: bool,
    ) -> None:
        rule = transform.rule()
        divided = rule and _divided(rule)
        assert divided
        start, moves, self._margin = divided
        self._start, self._moves = program_of(start), augment.program(moves, jitters=False)
        self.pixels, self.rows, self.training = pixels, rows, training
        self._shape = self._fetch(np.arange(1)).shape[1:3]
        self._size = self._moves.draw(ImagePointers.of_shapes([self._shape]), 0).sizes[0].tolist()
        self.nbytes = 3 * len(rows) * int(np.prod(np.add(self._shape, 2 * self._margin)))

    def upload(self, device: torch.device) -> None:
        def padded(rows: np.ndarray) -> dict[str, torch.Tensor]:
            return {"images": pad(self._fetch(rows), [0, 0, *[self._margin] * 4])}

        self._images = uploaded(padded, len(self.rows), device)["images"]
        # The pixel offsets along each axis, forwards and backwards.
        forwards = (torch.arange(side, device=device) for side in self._size)
        self._orders = [torch.stack([steps, -steps]) for steps in forwards]

    def draw(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """Return each sample's first row and column, and whether each axis runs backwards."""
        first = self._moves.draw(ImagePointers.of_shapes([self._shape] * len(rows)), seed).steps[
            :, 0
        ]
        matrices = np.where((first["op"] == Op.MOVE)[:, None, None], first["matrix"], np.eye(3))
        is_backwards = matrices[:, [1, 0], [1, 0]] < 0
        return np.hstack(
            [matrices[:, [1, 0], 2] - is_backwards + self._margin, is_backwards]
        ).astype(np.int64)

    def batch(self, rows: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
        if self._moves.slots == 1:
            return self._images[rows].permute(0, 3, 1, 2)
        ys, xs = (drawn[:, axis, None] + self._orders[axis][drawn[:, 2 + axis]] for axis in (0, 1))
        return self._images[rows[:, None, None], ys[:, :, None], xs[:, None, :]].permute(0, 3, 1, 2)

    def _fetch(self, rows: np.ndarray) -> torch.Tensor:
        _, drawn = self.pixels.drawn(
            self.rows[rows], lambda found: self._start.draw(found, 0), self.training
        )
        return torch.from_numpy(drawn.batch(Output()))

"""Build augmentation programs in Python. `compiled/instructions.py` describes their format."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from stoker.images.compiled.calls import Output, Program
from stoker.images.compiled.instructions import (
    BYTES,
    ONE_PLANE,
    PACKED,
    PLANAR,
    RULE,
    Draw,
    Filter,
    Op,
    Style,
    Tone,
)

# A number, a uniform range (low, high), or a clipped normal (low, high, mean, std).
Amount = float | Sequence[float]
# The `bias` of an instruction that rounds, and of one that truncates as Pillow mostly does.
ROUNDS, TRUNCATES = 0.5, 1e-3
# A range that stops this far short of a whole number never reaches it.
ALMOST_ONE = 1 - 1e-6


class NotCompiled(Exception):
    """Raised for a transform that cannot be compiled. The message is the reason."""


class Rule:
    """A node in the tree of an augmentation program. Keywords are fields of `instructions.RULE`."""

    def __init__(
        self, draw: Draw, *amounts: Amount, children: Sequence["Rule"] = (), **fields: Any
    ) -> None:
        self.draw, self.amounts, self.children, self.fields = draw, amounts, children, fields

    def with_fields(self, **fields: Any) -> "Rule":
        return Rule(self.draw, *self.amounts, children=self.children, **self.fields | fields)

    def maybe(self, chance: float) -> "Rule":
        """Return a rule that applies this one with some probability."""
        return self.with_fields(chance=chance * self.fields.get("chance", 1)) if chance else NOTHING

    def walk(self) -> Iterator["Rule"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def is_random(self) -> bool:
        """True if two images of the same size can get different instructions."""
        fixed = Draw.SEQUENCE, Draw.VALUES, Draw.RESIZE, Draw.CENTRAL_BOX, Draw.CENTER_CROP
        has_range = self.draw == Draw.VALUES and any(np.ptp(a) for a in self.amounts)
        pads = self.draw in (Draw.PAD, Draw.PAD_TO_SIZE) and not self.fields.get("padding")
        is_fixed = (self.draw in (*fixed, Draw.TURN) and not has_range) or pads
        is_sometimes = 0 < self.fields.get("chance", 1) < 1
        return is_sometimes or not is_fixed or any(child.is_random for child in self.children)


def sequence(*rules: Rule) -> Rule:
    """Return a rule that applies these rules in order."""
    return Rule(Draw.SEQUENCE, children=rules)


NOTHING = sequence()


def choice(
    rules: Sequence[Rule],
    weights: ArrayLike | None = None,
    picks: int = 1,
    is_distinct: bool = False,
) -> Rule:
    """Return a rule that picks some of these rules at random, and applies them in that order."""
    shares = np.ones(len(rules)) if weights is None else np.asarray(weights, float)
    pairs = zip(rules, (shares / shares.sum()).tolist(), strict=True)
    children = [rule.with_fields(weight=share) for rule, share in pairs]
    style = Style.DISTINCT if is_distinct else Style.USUAL
    return Rule(Draw.CHOICE, children=children, picks=picks, style=style) if rules else NOTHING


def shuffled(rules: Sequence[Rule]) -> Rule:
    """Return a rule that applies all these rules in a random order."""
    return choice(rules, picks=len(rules), is_distinct=True)


def turn(mirrors: bool = False, flips: bool = False, transposes: bool = False) -> Rule:
    """Return a rule that mirrors left and right, flips up and down, and then transposes."""
    return Rule(Draw.TURN, mirrors + 2 * flips + 4 * transposes)


def tone(kind: Tone, *amounts: Amount, bias: float = ROUNDS) -> Rule:
    """Return a rule that applies one of the formulas in `compiled/colours.py`."""
    return Rule(Draw.VALUES, *amounts, op=Op.TONE, kind=kind, bias=bias)


def affine(
    angle: Amount = 0,
    shift: tuple[Amount, Amount] = (0, 0),
    scale: tuple[Amount, Amount] = (1, 1),
    shear: tuple[Amount, Amount] = (0, 0),
    **fields: Any,
) -> Rule:
    """Return a rule that warps an image. Each pair has an amount for x, and an amount for y."""
    return Rule(Draw.AFFINE, angle, *shift, *scale, *shear, **fields)


def program_of(root: Rule) -> Program:
    """Flatten a tree of rules into the array that the compiled code reads."""
    nodes = [root]
    # The list grows during the loop, so that each rule's children are adjacent.
    for node in nodes:
        nodes += node.children
    rules, first = np.zeros(len(nodes), RULE), 1
    rules["chance"], rules["centre"], rules["bias"] = 1, math.nan, ROUNDS
    rules["mask_kind"] = Filter.NEAREST_CORNER
    columns = {name: rules[name] for name in RULE.names or ()}
    for index, node in enumerate(nodes):
        layout = {"draw": node.draw, "first": first, "children": len(node.children)}
        first += len(node.children)
        for name, value in (node.fields | layout).items():
            columns[name][index] = value
        for place, amount in enumerate(node.amounts):
            numbers = tuple(amount) if np.ndim(amount) else (amount, amount)  # type: ignore[arg-type]
            columns["amounts"][index, place, : len(numbers)] = numbers
    return Program(rules, _most_steps(root) + 1, _most_waiting(root))


def _most_steps(rule: Rule) -> int:
    steps = [*map(_most_steps, rule.children)]
    if rule.draw == Draw.CHOICE:
        return rule.fields["picks"] * max(steps)
    return sum(steps) if rule.draw == Draw.SEQUENCE else 1


def _most_waiting(rule: Rule) -> int:
    own = max(1, len(rule.children), rule.fields.get("picks", 0))
    return own + max(map(_most_waiting, rule.children), default=0)


# A program that changes nothing, for converting images.
COPY = program_of(NOTHING)


@dataclass(frozen=True)
class Form:
    """The format of the image between two transforms. The kernel always works on `uint8` RGB.

    In a float format, a value is `(pixel - mean) / std`, where `pixel` runs from 0 to 255.
    """

    container: Literal["PIL image", "array", "tensor", "tv_tensors.Image"]
    channels: int = 3
    is_float: bool = False
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    @property
    def is_tensor(self) -> bool:
        return self.container in ("tensor", "tv_tensors.Image")

    @property
    def output(self) -> Output:
        """The format in which the kernel is to write such an image."""
        if not self.is_float:
            return Output(BYTES)
        form = ONE_PLANE if self.channels == 1 else PLANAR if self.is_tensor else PACKED
        return Output.floats(self.mean, self.std, form)

    def normalised(self, mean: ArrayLike, std: ArrayLike) -> Self:
        """Return the format after subtracting `mean` and dividing by `std`."""
        means, stds = (np.asarray(values, float).reshape(-1) for values in (mean, std))
        if not {len(means), len(stds)} <= {1, self.channels} or not stds.all():
            raise NotCompiled("its mean and std do not suit the image")
        new_mean, new_std = self.mean + means * self.std, stds * self.std
        return replace(self, is_float=True, mean=(*new_mean.tolist(),), std=(*new_std.tolist(),))

    def pixel_values(self, fill: ArrayLike | None) -> list[float]:
        """Convert a fill colour in this format to RGB pixel values."""
        values = np.asarray(0 if fill is None else fill, float).reshape(-1)
        if len(values) not in (1, self.channels):
            raise NotCompiled("its fill does not suit the image")
        return (self.mean + (values if self.is_float else np.trunc(values)) * self.std).tolist()

    def fill_colour(self, fill: ArrayLike | None) -> list[int]:
        """Return a fill colour as uint8 RGB."""
        colour = [*map(round, self.pixel_values(fill))]
        if not 0 <= min(colour) <= max(colour) <= 255:
            raise NotCompiled("its fill lies outside the range of pixel values")
        return colour

    def require_pixel_values(self) -> None:
        """Raise `NotCompiled` for a normalised image, because colour steps need pixel values."""
        if self.is_float and (any(self.mean) or set(self.std) != {255}):
            raise NotCompiled("it changes the colours of a normalised image")

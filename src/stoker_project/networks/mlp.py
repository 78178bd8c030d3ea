"""A multilayer perceptron, for tabular data and other arrays of numbers."""

import math
from typing import Annotated

import torch
from annotated_types import Ge, Lt
from torch import nn


class MLP(nn.Sequential):
    """A network of `depth` hidden layers of `width` units, on flattened and standardised inputs."""

    def __init__(
        self,
        input_shape: list[int],
        num_outputs: int,
        width: Annotated[int, Ge(1)] = 256,
        depth: Annotated[int, Ge(0)] = 2,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.0,
    ) -> None:
        features = math.prod(input_shape)
        # Batch norm standardises the features, which may be in any units.
        super().__init__(nn.BatchNorm1d(features, affine=False))
        for _ in range(depth):
            self.extend(nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Dropout(dropout)))
            features = width
        self.append(nn.Linear(features, num_outputs))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.reshape(len(input), -1).to(next(self.parameters()).dtype))

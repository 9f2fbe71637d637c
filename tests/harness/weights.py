"""Compares the final weights of two training runs."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.harness.arrays import Array

Weights = dict[str, Array]

# Rounding errors stay below this limit. The smallest real bugs, such as a misplaced epsilon in
# Adam, exceed it.
MAX_RELATIVE_ERROR = 1e-4


def read_weights(file: Path) -> Weights:
    return dict(load_file(str(file)))


def compute_relative_error(weights: Weights, *, expected: Weights, initial: Weights) -> float:
    """Returns |weights - expected| / |expected - initial|, with L2 norms over the whole model."""
    return _compute_distance(weights, expected) / _compute_distance(expected, initial)


def _compute_distance(left: Weights, right: Weights) -> float:
    shapes = [{name: tensor.shape for name, tensor in side.items()} for side in (left, right)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the tensor names or shapes differ: {shapes[0]} and {shapes[1]}")
    squares = (np.square(left[name].astype(np.float64) - right[name]).sum() for name in left)
    return float(np.sqrt(sum(squares)))

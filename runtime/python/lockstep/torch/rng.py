"""Seeds the global generators of torch, NumPy and `random`, and detects their use."""

import ctypes
import enum
import random
from typing import Any

import numpy as np
import torch

_MASK = 2**64 - 1
_MT19937_STATE_BYTES = 625 * 4  # The key of 624 words, and the position in it.


class Stream(enum.IntEnum):
    """Separates the seeds of the parts of a step."""

    FORWARD = 0
    SAMPLE = 0x53414D50 << 32
    COLLATE = 0x434F4C4C << 32
    UPDATE = 0x55504454 << 32
    MAP = 0x4D415050 << 32


def derive_seed(seed: int, stream: Stream, *counters: int) -> int:
    """Applies SplitMix64 for each counter. A resumed job relies on the result never changing."""
    key = seed ^ stream
    for counter in counters:
        key = (key + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK
        key ^= key >> 31
    return key


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    # NumPy and PyTorch both use a Mersenne Twister with a 32-bit seed. PyTorch takes the low half
    # of `seed`, so NumPy gets the high half, or both would produce the same sequence.
    np.random.seed(seed >> 32)
    random.seed(seed)


def _get_numpy_state() -> Any:
    generator = np.random.get_bit_generator()
    if not isinstance(generator, np.random.MT19937):
        return repr(generator.state)
    # np.random.get_state takes 100 microseconds, which a small model's step would notice.
    return ctypes.string_at(generator.ctypes.state_address, _MT19937_STATE_BYTES)


def get_generator_states() -> list[Any]:
    """Returns a value that compares unequal once any generator has been used."""
    states = [
        torch.default_generator.get_state().numpy().tobytes(),
        _get_numpy_state(),
        random.getstate(),
    ]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state().numpy().tobytes())
    return states

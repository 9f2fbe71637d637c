"""Reads the IDX and npy files that a manifest can name."""

import gzip
import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_array(file: Path) -> Array:
    """Reads an IDX or npy file, plain or gzipped, as a row-major array in native byte order."""
    content = file.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    array = (
        np.load(io.BytesIO(content)) if content.startswith(b"\x93NUMPY") else _parse_idx(content)
    )
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def _parse_idx(content: bytes) -> Array:
    element_type, dimension_count = content[2:4]
    shape = np.frombuffer(content, ">u4", count=dimension_count, offset=4).tolist()
    values: Array = np.frombuffer(content, _IDX_TYPES[element_type], offset=4 + 4 * dimension_count)
    return values.reshape(shape)

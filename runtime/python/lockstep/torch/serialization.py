"""torch.save and torch.load for training state. Loading never executes code from the data."""

import collections
import copyreg
import io
import pathlib
import pickle
import types
from typing import Any

import numpy as np
import torch

_NUMPY_RECONSTRUCTORS = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
_SAFE_GLOBALS: list[Any] = [
    *_NUMPY_RECONSTRUCTORS,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in np.typecodes["All"]},
    collections.defaultdict,
    collections.deque,
    pathlib.PosixPath,
    types.SimpleNamespace,
    bytes,
    dict,
    float,
    frozenset,
    int,
    list,
]


class _Pickler(pickle.Pickler):
    # By default, pickle fills these containers with opcodes that weights_only rejects.
    dispatch_table = copyreg.dispatch_table | {
        collections.deque: lambda value: (collections.deque, (list(value), value.maxlen)),
        collections.defaultdict: lambda value: (
            collections.defaultdict,
            (value.default_factory, dict(value)),
        ),
    }


_PICKLE_MODULE = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)


def serialize(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file, pickle_module=_PICKLE_MODULE)
    return file.getvalue()


def deserialize(data: bytes, device: str = "cpu") -> Any:
    # On exit, safe_globals would also remove the entries that the script has added.
    registered = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([x for x in _SAFE_GLOBALS if x not in registered]):
        return torch.load(io.BytesIO(data), map_location=device, weights_only=True)


def _check_loadable(data: bytes) -> None:
    try:
        deserialize(data, "meta")  # This allocates no tensor memory.
    except RuntimeError:  # Sparse and quantized tensors need their values to load.
        deserialize(data)


def serialize_checked(values: list[Any], names: list[str]) -> bytes:
    """Serializes `values`, or raises TypeError with the name of one that would not load."""
    try:
        data = serialize(values)
        _check_loadable(data)
    except (pickle.PickleError, TypeError, AttributeError):
        for value, name in zip(values, names, strict=True):
            _check_round_trip(value, name)
        raise
    return data


def _check_round_trip(value: Any, name: str) -> None:
    try:
        data = serialize(value)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise TypeError(f"the state of {name} cannot be saved: {error}") from error
    try:
        _check_loadable(data)
    except pickle.UnpicklingError as error:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            classes = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        raise TypeError(
            f"the state of {name} holds {', '.join(classes) or 'a value'}, which a checkpoint "
            "cannot load; use tensors, NumPy values and built-in types, or register the class "
            "with torch.serialization.add_safe_globals"
        ) from error

"""The C functions and structures of liblockstep-python.so."""

import ctypes
import enum
from collections.abc import Callable
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

StoreCallback = CFUNCTYPE(c_void_p, c_char_p, c_char_p)

# loop_abi.h documents the next four types.


class LoopSettings(ctypes.Structure):
    _fields_ = (
        ("sample_count", c_uint64),
        ("global_batch_size", c_uint64),
        ("micro_batch_size", c_uint64),
        ("seed", c_uint64),
        ("total_steps", c_int64),
        ("log_every", c_int64),
        ("shuffle", c_bool),
        ("drop_last", c_bool),
        ("reproducible", c_bool),
        ("has_fixed_micro_batches", c_bool),
        ("allows_non_finite_gradient", c_bool),
        ("tensors", POINTER(c_uint64)),
        ("tensor_count", c_uint64),
        ("gradient_floats", c_uint64),
        ("validation_sample_count", c_uint64),
        ("validation_loss", c_double),
    )


class EventKind(enum.IntEnum):
    CONFIGURE = 0
    BEGIN_GENERATION = enum.auto()
    LOAD_BATCH = enum.auto()
    BACKWARD = enum.auto()
    UPDATE = enum.auto()
    SAVE_STATE = enum.auto()
    LOAD_STATE = enum.auto()
    SAVE_RANK_STATE = enum.auto()
    LOAD_RANK_STATE = enum.auto()
    FLATTEN_WEIGHTS = enum.auto()
    WRITE_MODEL = enum.auto()
    EXIT = enum.auto()


class LoopEvent(ctypes.Structure):
    _fields_ = (
        ("kind", c_uint8),
        ("is_local_sgd", c_bool),
        ("is_async", c_bool),
        ("is_exact", c_bool),
        ("accumulates", c_bool),
        ("is_from_checkpoint", c_bool),
        ("ends_round", c_bool),
        ("rank", c_int32),
        ("world_size", c_int32),
        ("steps_done", c_int64),
        ("state_step", c_int64),
        ("begin", c_uint64),
        ("end", c_uint64),
        ("data", c_void_p),
        ("size", c_uint64),
        ("scale", c_float),
        ("loss", c_float),
        ("loss_weight", c_float),
    )


class Response(enum.IntEnum):
    DONE = 0
    ABANDON_GENERATION = enum.auto()
    REJECT = enum.auto()
    CANCEL = enum.auto()


_library = ctypes.CDLL(str(Path(__file__).parent / "native/lib/liblockstep-python.so"))


def _bind_function(name: str, *parameter_types: Any) -> Callable[..., None]:
    """Wraps the C function `lockstep<name>`, so that its error message raises RuntimeError."""
    function = getattr(_library, f"lockstep{name}")
    function.argtypes, function.restype = parameter_types, c_char_p

    def call_checked(*arguments: Any) -> None:
        if message := function(*arguments):
            raise RuntimeError(f"lockstep: {message.decode(errors='replace')}")

    return call_checked


_GROUP = _LOOP = c_void_p
_BUFFER = (c_void_p, c_size_t)
_SETTINGS = POINTER(LoopSettings)

connect = _bind_function(
    "Connect", StoreCallback, c_int, c_int, c_double, c_bool, POINTER(_GROUP), POINTER(c_bool)
)
abort = _bind_function("Abort", _GROUP)
close = _bind_function("Close", _GROUP)
all_reduce = _bind_function("AllReduce", _GROUP, *_BUFFER, c_uint8, c_uint8)
reduce_scatter = _bind_function("ReduceScatter", _GROUP, *_BUFFER, c_uint8, c_uint8)
broadcast = _bind_function("Broadcast", _GROUP, *_BUFFER, c_int)
all_gather = _bind_function("AllGather", _GROUP, *_BUFFER)
barrier = _bind_function("Barrier", _GROUP)
exchange = _bind_function("Exchange", _GROUP, *_BUFFER, c_int, *_BUFFER, c_int)

create_loop = _bind_function("CreateLoop", _SETTINGS, POINTER(LoopEvent), POINTER(_LOOP))
resume_loop = _bind_function("ResumeLoop", _LOOP, c_uint8)
destroy_loop = _bind_function("DestroyLoop", _LOOP)
all_gather_in_loop = _bind_function(
    "AllGatherInLoop",
    _LOOP,
    *_BUFFER,
    c_int64,
    c_bool,
    POINTER(POINTER(c_int64)),
    POINTER(c_void_p),
)
get_micro_batches = _bind_function(
    "GetMicroBatches", _LOOP, c_int64, POINTER(POINTER(c_size_t)), POINTER(c_size_t)
)
get_sample_indices = _bind_function(
    "GetSampleIndices", _SETTINGS, c_int64, c_size_t, c_size_t, POINTER(c_size_t)
)

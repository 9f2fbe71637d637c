"""This worker's side of the membership and step protocol, which runs in C++."""

import contextlib
import ctypes
import enum
import faulthandler
import signal
import sys
from typing import Any, NoReturn

from lockstep import _native
from lockstep._native import EventKind, Response
from lockstep.torch.serialization import deserialize, serialize

_STDERR_FD = 2


class CollectiveTag(enum.IntEnum):
    """Identifies an all-gather, so that ranks that make different calls get an error."""

    BEGIN_GENERATION = 0
    END_STEP = enum.auto()
    STOP_VOTE = enum.auto()
    STEP_RECORDS = enum.auto()
    MAP = enum.auto()
    USER = enum.auto()


def read_bytes(address: int, size: int) -> bytes:
    # ctypes.string_at is limited to 2 GiB before Python 3.12.
    return bytes((ctypes.c_char * size).from_address(address)) if size else b""


class Protocol:
    """Yields events, each of which stays current until the next call of `resume`."""

    def __init__(self, settings: _native.LoopSettings) -> None:
        self.settings = settings
        self.event = _native.LoopEvent()
        self._handle = ctypes.c_void_p()
        self._response_data: bytes | None = None
        self._is_started = False

    @property
    def is_running(self) -> bool:
        return bool(self._handle)

    def resume(self, response: Response = Response.DONE) -> None:
        if not self._is_started:
            # The C++ watchdog raises this signal before it ends a stalled worker.
            faulthandler.register(signal.SIGRTMAX, file=_STDERR_FD)
            _native.create_loop(self.settings, self.event, self._handle)
            self._is_started = True
        try:
            _native.resume_loop(self._handle, response)
        except RuntimeError:
            self._destroy()
            raise
        self._response_data = None
        if self.event.kind == EventKind.EXIT:
            self._destroy()

    def _destroy(self) -> None:
        _native.destroy_loop(self._handle)
        self._handle = ctypes.c_void_p()

    def set_response_data(self, data: bytes | None) -> None:
        self._response_data = data
        self.event.data = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value
        self.event.size = len(data or b"")

    def reject(self, message: str) -> NoReturn:
        """Fails the job without a retry, and exits the process."""
        sys.stdout.flush()
        self.set_response_data(message.encode())
        self.resume(Response.REJECT)
        raise AssertionError("Response.REJECT returned")

    def cancel(self) -> None:
        """Leaves the job after an exception."""
        if self.is_running:
            with contextlib.suppress(RuntimeError):  # The C++ side unwinds with this error.
                self.resume(Response.CANCEL)

    def all_gather_bytes(
        self, data: bytes, tag: CollectiveTag, is_last: bool = False
    ) -> list[bytes] | None:
        """Returns each rank's `data`, or None if a peer has failed.

        The last call in an UPDATE or BEGIN_GENERATION event must set `is_last`.
        """
        size_pointer, address = ctypes.POINTER(ctypes.c_int64)(), ctypes.c_void_p()
        _native.all_gather_in_loop(
            self._handle, data, len(data), tag, is_last, size_pointer, address
        )
        if not size_pointer:
            return None
        sizes = size_pointer[: self.event.world_size]
        base, stride = address.value or 0, max(sizes)
        return [read_bytes(base + rank * stride, size) for rank, size in enumerate(sizes)]

    def all_gather(self, value: Any, tag: CollectiveTag) -> list[Any] | None:
        """Like all_gather_bytes, for any value that `serialize` accepts."""
        if self.event.world_size == 1:
            return [value]
        gathered = self.all_gather_bytes(serialize(value), tag)
        return None if gathered is None else [deserialize(data) for data in gathered]

    def get_micro_batches(self, steps_done: int) -> list[tuple[int, int]]:
        """Returns this rank's (begin, end) positions in a step. Call it in a LOAD_BATCH event."""
        ranges, count = ctypes.POINTER(ctypes.c_size_t)(), ctypes.c_size_t()
        _native.get_micro_batches(self._handle, steps_done, ranges, count)
        return [(ranges[2 * i], ranges[2 * i + 1]) for i in range(count.value)]

    def get_sample_indices(self, steps_done: int, begin: int, end: int) -> list[int]:
        indices = (ctypes.c_size_t * (end - begin))()
        _native.get_sample_indices(self.settings, steps_done, begin, end, indices)
        return indices[:]

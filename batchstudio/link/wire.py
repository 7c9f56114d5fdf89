"""The messages between a trainer and a viewer. They contain only JSON and arrays of numbers."""

import json
import math
import socket
import struct
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchstudio import errors
from batchstudio.base import machine, validation

VERSION = 2
"""Raise it whenever a message changes. Both ends refuse any other version than their own."""

MAX_QUESTION_BYTES, MAX_ANSWER_BYTES = 4 << 20, 1 << 30
MAX_ROWS_BYTES = 16 << 20
"""The most bytes of rows that one question may ask for."""

LEASE_SECONDS = 5.0
"""A viewer that has paused the trainer is disconnected if it is silent for this long."""

MAX_WAIT_SECONDS = 2.0
"""The most seconds that one question waits for the trainer to be ready."""

_MAGIC = b"BSTU"
# The magic bytes, the version, the bytes of JSON, and the bytes of arrays.
_HEADER = struct.Struct("<4sIQQ")
_SEND_BYTES = 1 << 18

Message = dict[str, Any]
"""JSON values by name. The key `arrays` has a dict of NumPy arrays."""


class ProtocolError(errors.Error):
    """The bytes received are not a valid message. The connection cannot be used any more."""


def send(link: socket.socket, message: Message) -> None:
    """Sends a message. The socket's timeout limits each wait for the other end to read."""
    arrays: Mapping[str, np.ndarray] = message.get("arrays", {})
    listed = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    text = json.dumps(message | {"arrays": listed}).encode()
    size = sum(array.nbytes for array in arrays.values())
    link.sendall(_HEADER.pack(_MAGIC, VERSION, len(text), size) + text)
    for array in arrays.values():
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _SEND_BYTES):
            link.sendall(flat[start : start + _SEND_BYTES].data)


def receive(link: socket.socket, most: int, deadline: float = math.inf) -> Message:
    """Returns the next message, which may have up to `most` bytes.

    Raises:
        OSError: If the other end has gone, or `time.monotonic()` passes `deadline`.
        ProtocolError: If the message is not valid.
    """
    magic, version, length, size = _HEADER.unpack(_read_exactly(link, _HEADER.size, deadline))
    if magic != _MAGIC:
        raise ProtocolError("The other end of the socket is not batchstudio.")
    if version != VERSION:
        age = "an older" if version < VERSION else "a newer"
        raise ProtocolError(
            f"The other end of the socket has {age} batchstudio, with protocol version {version}. "
            f"This one has version {VERSION}. Install the same release for the trainer and the "
            "viewer, and restart the one that you have changed."
        )
    if length + size > most:
        raise ProtocolError(
            f"A message of {machine.size_text(length + size)} is past the limit of "
            f"{machine.size_text(most)}."
        )
    text, payload = _read_exactly(link, length, deadline), _read_exactly(link, size, deadline)
    try:
        message = dict(json.loads(text))
        start = 0
        for name, (kind, shape) in message["arrays"].items():
            if np.dtype(kind).kind not in "biuf":
                raise ValueError(f"{kind} is not a type of number")
            array = np.frombuffer(payload, kind, math.prod(map(int, shape)), start)
            message["arrays"][name] = array.reshape(shape)
            start += array.nbytes
    except Exception as error:
        raise ProtocolError(f"A message cannot be read: {errors.describe(error)}") from error
    return message


def _read_exactly(link: socket.socket, count: int, deadline: float) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if time.monotonic() > deadline:
            raise TimeoutError
        if not (got := link.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[got:]
    return data


def seconds_to_wait(question: Message) -> float:
    """Returns how long a question may wait for the trainer."""
    return min(validation.not_negative("seconds", question["seconds"]), MAX_WAIT_SECONDS)

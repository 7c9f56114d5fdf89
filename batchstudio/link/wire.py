"""Messages between a trainer and a viewer. They hold JSON and arrays of numbers, and no more."""

import json
import math
import socket
import struct
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchstudio import byte_sizes, checks, errors

VERSION = 1
MAX_QUESTION_BYTES, MAX_ANSWER_BYTES = 4 << 20, 1 << 30
MAX_ROWS_BYTES = 16 << 20
"""What one question may ask for of the ring."""

LEASE_SECONDS = 5.0
"""A viewer that holds the trainer, and is silent for this long, is dropped."""

LONGEST_WAIT = 2.0
"""How long one question waits for the trainer to come by."""

_MAGIC = b"BSTU"
_HEAD = struct.Struct("<4sIQQ")

Message = dict[str, Any]
"""JSON, and under `arrays` NumPy arrays by name."""


class ProtocolError(errors.Error):
    """What came is not a message of ours. The connection is of no more use."""


def send(link: socket.socket, message: Message) -> None:
    """The socket's timeout bounds each wait for the other end to read."""
    arrays: Mapping[str, np.ndarray] = message.get("arrays", {})
    listed = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    text = json.dumps(message | {"arrays": listed}).encode()
    size = sum(array.nbytes for array in arrays.values())
    link.sendall(_HEAD.pack(_MAGIC, VERSION, len(text), size) + text)
    for array in arrays.values():
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, len(flat), 1 << 18):
            link.sendall(flat[start : start + (1 << 18)].data)


def receive(link: socket.socket, most: int, deadline: float = math.inf) -> Message:
    """Raises `OSError` if the other end has gone, or is too slow."""
    magic, version, length, size = _HEAD.unpack(_exactly(link, _HEAD.size, deadline))
    if magic != _MAGIC:
        raise ProtocolError("The other end of the socket is not batchstudio.")
    if version != VERSION:
        raise ProtocolError(
            f"The other end speaks protocol version {version}, and this batchstudio version "
            f"{VERSION}. Install the same release for the trainer and the viewer."
        )
    if length + size > most:
        raise ProtocolError(
            f"A message of {byte_sizes.size_text(length + size)} is past the limit of "
            f"{byte_sizes.size_text(most)}."
        )
    text, payload = _exactly(link, length, deadline), _exactly(link, size, deadline)
    try:
        message, start = dict(json.loads(text)), 0
        for name, (kind, shape) in message["arrays"].items():
            if np.dtype(kind).kind not in "biuf":
                raise ValueError(f"{kind} is not a type of number")
            array = np.frombuffer(payload, kind, math.prod(map(int, shape)), start)
            message["arrays"][name], start = array.reshape(shape), start + array.nbytes
    except Exception as error:
        raise ProtocolError(f"A message cannot be read: {errors.describe(error)}") from error
    return message


def _exactly(link: socket.socket, count: int, deadline: float) -> bytearray:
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
    return min(checks.not_negative("seconds", question["seconds"]), LONGEST_WAIT)

"""Writes scalars in TensorBoard's event format.

clu's writers need TensorFlow. tensorboardX imports PyTorch wherever it is installed, and its
writer thread blocks the run for good on a full disk. The format itself is three small messages.
"""

import struct
import time
from collections.abc import Mapping
from pathlib import Path

import google_crc32c


def start(path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(_record(0, _field(3, b"brain.Event:2")))  # Event.file_version


def append(path: Path, step: int, scalars: Mapping[str, float]) -> None:
    values = (  # Summary.Value: tag, and simple_value as a 32-bit field 2.
        _field(1, tag.encode()) + b"\x15" + struct.pack("<f", value)
        for tag, value in scalars.items()
    )
    summary = b"".join(_field(1, value) for value in values)
    with path.open("ab") as file:
        file.write(_record(step, _field(5, summary)))  # Event.summary


def _record(step: int, content: bytes) -> bytes:
    """An Event with its wall_time and step, framed as a TFRecord."""
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _field(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)

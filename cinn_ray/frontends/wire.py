"""Mapped files, and as much of protobuf's wire format as finding weights needs."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cinn_ray.errors import ModelError
from cinn_ray.files import open_input

_FEWEST_DROPPED = 1 << 16  # Bytes.


def map_file(path: Path) -> memoryview:
    with open_input(path, ModelError) as file:
        try:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot map {path} into memory ({error}). Copy it to a local disk.") from error


def drop_pages(data: memoryview) -> None:
    """A part of a mapped file stops counting as this process's memory, until it is read again."""
    if isinstance(data.obj, mmap.mmap) and len(data) >= _FEWEST_DROPPED:
        start = np.frombuffer(data, np.uint8).ctypes.data - np.frombuffer(data.obj, np.uint8).ctypes.data
        data.obj.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, len(data))


def read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("varint too long")


def read_varints(data: memoryview) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = read_varint(data, position)
        yield value


def read_fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, the bytes of its value, and its whole encoding."""
    position = 0
    while position < len(data):
        tag, start = read_varint(data, position)
        wire_type = tag & 7
        if wire_type == 0:
            end = read_varint(data, start)[1]
        elif wire_type == 2:
            length, start = read_varint(data, start)
            end = start + length
        elif wire_type in (1, 5):
            end = start + (8 if wire_type == 1 else 4)
        else:
            raise ValueError("unknown wire type")
        if end > len(data):
            raise ValueError("field runs past its message")
        yield tag >> 3, data[start:end], data[position:end]
        position = end


def read_text(message: memoryview, wanted: int) -> str:
    return next((str(value, "utf-8") for number, value, _ in read_fields(message) if number == wanted), "")


def encode_field(number: int, body: bytes) -> bytes:
    header, length = bytearray([number << 3 | 2]), len(body)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + body

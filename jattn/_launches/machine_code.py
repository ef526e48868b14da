"""Has XLA compile a program of one kernel, and takes the kernel's machine code out of the result.

Mosaic hands that code to nobody. But it is part of a serialised executable, which is a Riegeli file within another.
Both formats are public: Riegeli's "records file format", and Snappy's "format description" for its chunks.
"""

import re
import struct
from collections.abc import Iterator
from typing import Any

_RIEGELI = b"\x83\xafp\xd1\r\x88J?\x00\x00\x00\x00\x00\x00\x00\x00@\x00\x00\x00\x00\x00\x00\x00"  # how a file starts
_BLOCK = 2**16  # bytes, each of which starts with a header
_BLOCK_HEADER = 24
_CHUNK_HEADER = struct.Struct("<8xQ8xc15x")  # the bytes of its data, and its type
_CUBIN = re.compile(rb"\x7fELF\x02\x01\x01.{9}\x02\x00\xbe\x00", re.DOTALL)  # an executable for CUDA
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")


class UnknownForm(Exception):
    """This release of JAX has built something in a way that the bridge does not know."""


def machine_code(program: Any) -> bytes:
    """Takes a lowered program, and returns a cubin."""
    data = program.compile().runtime_executable().serialize()
    try:
        (cubin,) = _cubins(data)
    except (ValueError, IndexError, struct.error) as error:
        raise UnknownForm(f"an executable does not hold one kernel's machine code: {error}") from error
    return cubin


def _cubins(data: bytes) -> Iterator[bytes]:
    if (start := data.find(_RIEGELI)) >= 0:
        yield from _cubins(b"".join(_records(data[start:])))
        return
    for found in _CUBIN.finditer(data):
        segments, sections, *counts = _ELF_TABLES.unpack_from(data, found.start())
        end = max(segments + counts[0] * counts[1], sections + counts[2] * counts[3])
        yield data[found.start() : found.start() + end]


def _records(file: bytes) -> Iterator[bytes]:
    """Yields the records of each simple chunk, joined. Other data may follow the file."""
    chunks = b"".join(file[start + _BLOCK_HEADER : start + _BLOCK] for start in range(0, len(file), _BLOCK))
    at = 0
    while at + _CHUNK_HEADER.size <= len(chunks):
        size, kind = _CHUNK_HEADER.unpack_from(chunks, at)
        data = chunks[at + _CHUNK_HEADER.size :][:size]
        at += _CHUNK_HEADER.size + size
        if kind == b"r" and len(data) == size:
            skipped, start = _varint(data, 1)  # the sizes of the records come first
            records = data[start + skipped :]
            if data[0] not in b"\0s":
                raise ValueError(f"it is compressed by method {chr(data[0])!r}")
            yield _unsnap(records[_varint(records, 0)[1] :]) if data[0] else records


def _unsnap(data: bytes) -> bytes:
    """Each element is some literal bytes, or a copy of earlier ones."""
    made = bytearray()
    _, at = _varint(data, 0)
    while at < len(data):
        count, kind = divmod(data[at], 4)
        width = max(count - 59, 0) if kind == 0 else (1, 2, 4)[kind - 1]
        number = int.from_bytes(data[at + 1 : at + 1 + width], "little")
        at += 1 + width
        if kind == 0:
            length = 1 + (number if width else count)
            made += data[at : at + length]
            at += length
            continue
        length, back = (4 + count % 8, count // 8 * 256 + number) if kind == 1 else (1 + count, number)
        start = len(made) - back
        made += made[start : start + length] if length <= back else (made[start:] * length)[:length]
    return bytes(made)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Returns the number, and the place after it."""
    if data[at] < 128:
        return data[at], at + 1
    rest, end = _varint(data, at + 1)
    return data[at] - 128 + rest * 128, end

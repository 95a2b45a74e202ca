"""Request bodies that a client has compressed, as TypeSafe's SDK does by default."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import zstandard

from logprobe.contract import RequestError
from logprobe.contract.threads import stop_if_abandoned
from logprobe.openai_layer.middleware.traffic import check_size
from logprobe.openai_layer.settings import Settings

_PIECE_BYTES = 2**18

READERS: Mapping[str, Callable[[io.BytesIO], Any]] = {
    "gzip": gzip.open,
    "zstd": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}


def unpacked(pieces: list[bytes], encoding: str, settings: Settings) -> list[bytes]:
    """Stops at the limit on a body's size, however much more the bytes would unpack to."""
    plain, size = [], 0
    try:
        with READERS[encoding](io.BytesIO(b"".join(pieces))) as reader:
            while piece := reader.read(_PIECE_BYTES):
                stop_if_abandoned()
                check_size(size := size + len(piece), settings)
                plain.append(piece)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise RequestError(f"The body is not valid {encoding}.", code="invalid_json") from None
    return plain

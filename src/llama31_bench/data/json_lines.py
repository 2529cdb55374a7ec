"""Streams the documents of C4-style JSON lines."""

import bz2
import codecs
import gzip
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from backports import zstd

from llama31_bench.errors import BadInput

MAX_LINE_BYTES = 4 * 2**20  # tokenizing takes some 150 times a document's size in memory
_OPEN_ZSTD = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})  # for `zstd --long`
_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".zst": _OPEN_ZSTD,
    ".zstd": _OPEN_ZSTD,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}


def read_documents(path: Path, field: str, advance: Callable[[int], None]) -> Iterator[str]:
    """Tells `advance` of the bytes that it has taken from the file as stored."""
    with path.open("rb") as stored, _OPENERS.get(path.suffix.lower(), nullcontext)(stored) as stream:
        next_line, position = partial(stream.readline, MAX_LINE_BYTES + 1), 0
        for number in count(1):
            try:
                line = next_line()
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
                if record := line.removeprefix(codecs.BOM_UTF8).strip():
                    yield _text(record, field)
            except json.JSONDecodeError as error:
                raise BadInput(f"{path}, line {number}: broken JSON at column {error.colno}: {error.msg}") from None
            except UnicodeDecodeError:
                raise BadInput(
                    f"{path}, line {number}: not UTF-8. A compressed file's name must end in {', '.join(_OPENERS)}."
                ) from None
            except (ValueError, RecursionError, OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise BadInput(f"{path}, line {number}: {error}") from None
            if stored.seekable() and (number % 256 == 0 or not line):
                advance(stored.tell() - position)
                position = stored.tell()
            if not line:
                return


def _text(record: bytes, field: str) -> str:
    document = json.loads(record.decode())
    text = document.get(field) if isinstance(document, dict) else None
    if not isinstance(text, str):
        raise ValueError(f'expected an object whose "{field}" is a string')
    text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
    return text

"""Undoing the compression of an answer, so that a secret in it can be seen."""

import zlib
from collections.abc import Iterator
from compression import zstd

# A small body can stand for a huge one, so it comes out in pieces of this size.
PIECE_BYTES = 256 * 1024
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
ERRORS = (zlib.error, zstd.ZstdError)


class Unreadable(Exception):
    """An answer is compressed in a way that cannot be undone here."""


class Decoder:
    """Passes a body that is not compressed."""

    # Whether the body may end here.
    is_whole = True

    def __call__(self, data: bytes) -> Iterator[bytes]:
        yield data


class Inflater(Decoder):
    """Decodes gzip and deflate."""

    def __init__(self) -> None:
        self._state = zlib.decompressobj(GZIP_OR_ZLIB)

    def __call__(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or (len(piece) == PIECE_BYTES and not self._state.eof):
            if self._state.eof:
                self._state = zlib.decompressobj(GZIP_OR_ZLIB)
            yield (piece := self._state.decompress(data, PIECE_BYTES))
            data = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            self.is_whole = self._state.eof


class Unzstd(Decoder):
    """Decodes Zstandard."""

    def __init__(self) -> None:
        self._state = zstd.ZstdDecompressor()

    def __call__(self, data: bytes) -> Iterator[bytes]:
        while data or not (self._state.needs_input or self._state.eof):
            if self._state.eof:
                self._state = zstd.ZstdDecompressor()
            yield self._state.decompress(data, PIECE_BYTES)
            data = self._state.unused_data
            self.is_whole = self._state.eof


def decoder_for(codings: list[bytes]) -> Decoder:
    """Return a decoder for a body that has these `Content-Encoding` headers."""
    match [coding.lower() for coding in codings if coding.lower() not in (b"", b"identity")]:
        case []:
            return Decoder()
        case [b"gzip" | b"x-gzip" | b"deflate"]:
            return Inflater()
        case [b"zstd"]:
            return Unzstd()
    raise Unreadable

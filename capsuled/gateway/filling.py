"""Putting secrets into a request's headers, and taking them out of all that comes back."""

import base64
import binascii
import json
import string
import urllib.parse

# Shorter runs of base64 turn up by chance.
SHORTEST_ENCODED = 8
WORD_LETTERS = f"{string.ascii_letters}{string.digits}-_.~+/=%".encode()


def _in_base64(value: bytes, offset: int) -> bytes:
    """Return the characters that any base64 of a text has for `value`, if that starts `offset` bytes into a group."""
    first = -(-offset * 8 // 6)
    return base64.b64encode(bytes(offset) + value)[first : (offset + len(value)) * 8 // 6]


def _spellings(value: bytes, placeholder: bytes) -> dict[bytes, bytes]:
    """Map each way in which a server may echo a value to what stands for it."""
    in_json = json.dumps(value.decode("latin-1"))[1:-1].encode()
    plain = (value, in_json, in_json.replace(b"/", b"\\/"), urllib.parse.quote_from_bytes(value, safe="").encode())
    encoded = {_in_base64(value, offset): _in_base64(placeholder, offset) for offset in range(3)}
    return dict.fromkeys(plain, placeholder) | {
        old: new for old, new in encoded.items() if len(old) >= SHORTEST_ENCODED
    }


class Replacer:
    """Replaces one text in a stream. It holds back only an end that could be the start of that text."""

    def __init__(self, old: bytes, new: bytes) -> None:
        self._old = old
        self._new = new
        self.held = b""

    def feed(self, data: bytes, *, is_last: bool) -> bytes:
        *before, rest = (self.held + data).split(self._old)
        start = -1 if is_last else rest.find(self._old[0], max(0, len(rest) - len(self._old) + 1))
        while start >= 0 and not self._old.startswith(rest[start:]):
            start = rest.find(self._old[0], start + 1)
        rest, self.held = (rest, b"") if start < 0 else (rest[:start], rest[start:])
        return self._new.join([*before, rest])


class Scrubber:
    """Replaces several texts in a stream, the longest first.

    Where its pieces end must not depend on those texts, or a capsule could guess a secret byte by byte. So it keeps
    back all of a last word, and not only the part that could start one of them.
    """

    def __init__(self, replacements: dict[bytes, bytes]) -> None:
        self._stages = [Replacer(old, replacements[old]) for old in sorted(replacements, key=len, reverse=True)]
        self._letters = WORD_LETTERS + bytes(set(b"".join(replacements)))
        self._most_kept = sum(map(len, replacements))
        self.kept = b""

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes:
        """Return what can be passed on. After the last piece, it is ready for another stream."""
        for stage in self._stages:
            data = stage.feed(data, is_last=is_last)
        data = self.release() + data
        room = 0 if is_last else self._most_kept - sum(len(stage.held) for stage in self._stages)
        end = data[max(0, len(data) - room) :]
        self.kept = end[len(end.rstrip(self._letters)) :]
        return data[: len(data) - len(self.kept)]

    def release(self) -> bytes:
        """Give up the last word, as far as it cannot start one of the texts."""
        kept, self.kept = self.kept, b""
        return kept

    def whole(self, data: bytes) -> bytes:
        return self.feed(data, is_last=True)


class Filler:
    """The secrets of one connection."""

    def __init__(self) -> None:
        self.values: dict[bytes, bytes | None] = {}
        # Also for values that have been replaced since, which a server may still repeat.
        self._echoes: dict[bytes, bytes] = {}
        self._last_logins: dict[bytes, bytes] = {}

    def set(self, placeholder: bytes, value: bytes | None) -> None:
        """Take a secret's value, less the white space that a file or `echo` leaves around it."""
        self.values[placeholder] = value = value and value.strip()
        if value:
            self._echoes |= _spellings(value, placeholder)

    def hide(self, value: bytes) -> None:
        """Keep a value out of answers, though it is never filled in."""
        self._echoes |= _spellings(value, b"hidden")

    def _put_in(self, text: bytes) -> bytes:
        for placeholder, value in self.values.items():
            if value is not None:
                text = text.replace(placeholder, value)
        return text

    def _fill_header(self, text: bytes) -> bytes:
        scheme, _, token = text.partition(b" ")
        token = token.strip()
        try:
            login = base64.b64decode(token, validate=True) if scheme.lower() == b"basic" else b""
        except binascii.Error:
            login = b""
        if (filled := self._put_in(login)) == login:
            return self._put_in(text)
        self._last_logins[base64.b64encode(filled)] = token
        return b"%b %b" % (scheme, base64.b64encode(filled))

    def fill(self, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        """Return a request's headers with the values in place of the placeholders."""
        self._last_logins = {}
        return [(name, self._fill_header(value)) for name, value in headers]

    def scrubber(self) -> Scrubber:
        """Return what turns the values back into placeholders, in the answer to the last request."""
        return Scrubber(self._echoes | self._last_logins)

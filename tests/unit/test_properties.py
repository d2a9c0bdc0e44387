import array
import hashlib
import itertools
import os
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capsule_client.wire.framing import Lines
from capsule_client.wire.times import FOREVER, format_timespan, parse_timespan
from capsuled.base.digest import Digest
from capsuled.commands.output.storage import OutputFiles
from capsuled.commands.record import Summary
from capsuled.link.failures import Failure
from capsuled.linux import account_files
from capsuled.linux.descriptors import close_all
from capsuled.workers import accounts
from capsuled.workers.init.masking import Masker, Masks


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=40).map(b"".join)


def cut(data, draw):
    points = sorted(draw(st.sets(st.integers(0, len(data)))) | {0, len(data)})
    return [data[start:end] for start, end in itertools.pairwise(points)]


@given(made_of(b"a", b"bcd", b" ", b"\n", b"\r\n"), st.data())
def test_framing_does_not_depend_on_chunking(data, extra):
    lines = Lines(6)
    found = [line for chunk in [*cut(data, extra.draw), b""] for line in lines.feed(chunk)]
    whole = [line if len(line.removesuffix(b"\r")) <= 6 else None for line in data.split(b"\n")]
    assert found == [line for line in whole if line is None or line.strip()]


AWKWARD = made_of(b"a", b"\n", "é".encode(), "€".encode(), "😀".encode(), b"\xff", b"\x80", b"\xe2\x82", b"\xf0\x9f")


@given(AWKWARD, st.integers(0, 12), st.data())
def test_counts_and_tails_do_not_depend_on_chunking(data, retain, extra):
    runs = [(extra.draw(st.integers(0, 1)), chunk) for chunk in cut(data, extra.draw)]
    with tempfile.TemporaryDirectory() as folder:
        files, switches, size = OutputFiles(f"{folder}/c", os.devnull, 0o600), array.array("Q"), 0
        digest = Digest(switches)
        fd, *targets = map(files.open_for_writing, (files.combined, files.stream(0), files.stream(1)))
        for stream, chunk in [*runs, (0, b"")]:
            if len(switches) % 2 != stream:
                switches.append(size)
            size += os.write(fd, chunk)
            digest.count(fd, size)
            digest.copy(fd, size, targets)
        close_all([fd, *targets])
        summary = Summary(*digest.figures(), split=True)
        assert (summary.sha256, summary.lines) == (hashlib.sha256(data).hexdigest(), len(data.splitlines()))
        for stream in (0, 1):
            text = b"".join(chunk for which, chunk in runs if which == stream).decode(errors="replace")
            assert summary.characters[stream] == len(text)
            assert files.tail(summary, stream, retain, final=True) == text[max(0, len(text) - retain) :]


SECRETS = [b"abababab", b"abababab-longer", b"bab-longest"]


@given(made_of(b"a", b"b", b"ab", b"abababab", b"-longe", b"r", b"st", b"\n"), st.data())
def test_masking_does_not_depend_on_chunking(data, extra):
    masks = Masks()
    masks.add(b"\r\n  ".join([*SECRETS, b"short"]))
    whole, pieces = Masker(masks), Masker(masks)
    masked = b"".join(map(pieces.feed, cut(data, extra.draw))) + pieces.flush()
    assert masked == whole.feed(data) + whole.flush()
    hidden = {i + j for i in range(len(data)) for s in SECRETS if data.startswith(s, i) for j in range(len(s))}
    assert masked.replace(b"***", b"") == bytes(byte for i, byte in enumerate(data) if i not in hidden)
    assert (b"***" in masked) == bool(hidden)


@given(st.integers(0, FOREVER))
def test_timespans_survive_a_round_trip(ticks):
    assert parse_timespan(format_timespan(ticks)) == ticks


def test_timespans_as_the_contract_writes_them():
    assert format_timespan(FOREVER) == "10675199.02:48:05.4775807"
    assert parse_timespan("1.02:03:04.5") == 937_845_000_000
    for text in ("5", "24:00:00", "00:60:00", "00:00:01\n", "-00:00:01", "00:00:01.12345678"):
        with pytest.raises(ValueError, match="timespan"):
            parse_timespan(text)


ACCOUNT_FILE = made_of(b"a", b"7", b":", b":x:7:7::/h:", b"\n", b",", b"\0", b"\xff", b"99999999999", "²".encode())


@given(ACCOUNT_FILE, ACCOUNT_FILE, st.sampled_from(["a", "7", "a:a", "7:7", "root", ":"]))
def test_any_account_file_gives_an_account_or_a_refusal(passwd, group, user):
    try:
        account = accounts.resolve(user, account_files.parse_rows(passwd), account_files.parse_rows(group))
    except Failure:
        return
    assert all(0 <= id < 2**32 for id in (account.uid, *account.groups))
    assert "\0" not in account.name + account.home

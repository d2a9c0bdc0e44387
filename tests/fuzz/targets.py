"""Fuzz one of our parsers with Atheris: `targets.py TARGET -max_total_time=60`. With no arguments, list the targets."""

import contextlib
import io
import sys
import tempfile

import atheris
import msgspec

with atheris.instrument_imports(include=["capsuled", "capsule_client"]):
    from capsule_client.trees import records
    from capsule_client.trees.receiver import Receiver
    from capsule_client.wire import times
    from capsule_client.wire.errors import InvalidParams
    from capsule_client.wire.framing import Lines
    from capsuled.commands import outcome
    from capsuled.commands.record import EntryRecord, decode_record, encode
    from capsuled.images.sources import package_sources
    from capsuled.link.failures import Failure
    from capsuled.linux import account_files
    from capsuled.network.allowlist import Allowlist, parse_authority
    from capsuled.sandbox import events
    from capsuled.workers import accounts

from capsuled.base.caller import Caller

# The decoder is compiled code, which gives the fuzzer no hints, so it also builds packets from parts.
VALUES = [b"0", b"-9", b"-64", b"256", b"1e9", b"9" * 30, b"null", b'"deadline"', b'"\\ud800"', b"[]"]
VALUES += [b'{"step":"%b","errno":null,"message":""}' % step for step in (b"user", b"policy", b"other")]
CHILD = b'{"pid":1,"parent_pid":null,"depth":%d,"command_name":"","signals":[],"alive_after_cleanup":true}'
VALUES += [b'{"signals":[],"children":[%b]}' % (CHILD % depth) for depth in (0, 1)]
FIELDS = [b',"%b":%b' % (name.encode(), value) for name in events.Ended.__struct_fields__ for value in VALUES]


def framing(data):
    size, whole, pieces = 1 + sum(data[:1]) % 7, Lines(9), Lines(9)
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    assert [line for chunk in [*chunks, b""] for line in pieces.feed(chunk)] == whole.feed(data) + whole.feed(b"")


def init_messages(data):
    """Whatever is accepted from an init must give a record that can be stored and read again."""
    for packet in (data, b'{"op":"ended","id":"","time":1%b}' % b"".join(FIELDS[byte % len(FIELDS)] for byte in data)):
        try:
            event = events.decode_event(packet)
        except ValueError, msgspec.MsgspecError, RecursionError:
            continue
        if isinstance(event, events.Ended):
            record = EntryRecord("", "", Caller(0, 0, 0, []), 0, 0, "")
            record.end_reason, record.details = outcome.judge(record, event, out_of_memory=True)
            assert decode_record(encode(record)) == record


def account_tables(data):
    user, passwd, group = (data + b"\1\1").split(b"\1")[:3]
    with contextlib.suppress(Failure):
        found = accounts.resolve(
            user.decode(errors="replace"), account_files.parse_rows(passwd), account_files.parse_rows(group)
        )
        assert all(0 <= id <= account_files.LARGEST_ID for id in (found.uid, *found.groups)) and "\0" not in found.home


def allowlist_entries(data):
    text = data.decode(errors="replace")
    with contextlib.suppress(InvalidParams):
        allowlist = Allowlist([text])
        example = text.strip().replace("*.", "a.", 1).replace(":*", ":81").replace("*", "example.com")
        host, port = parse_authority(example)
        destination = parse_authority(f"{f'[{host}]' if ':' in host else host}:{port or 80}")
        assert allowlist.permits(destination, is_public=True)
    Allowlist(package_sources([text, f"deb http://{text}"]))


def timespans(data):
    with contextlib.suppress(ValueError):
        ticks = times.parse_timespan(data.decode(errors="replace"))
        assert times.parse_timespan(times.format_timespan(ticks)) == ticks


def trees(data):
    stream = io.BytesIO(records.HEADER.pack(records.FOLDER, 0o700, 0) + data)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.suppress(OSError):
        Receiver(stream, abs).receive(f"{folder}/top".encode())


if __name__ == "__main__":
    targets = {
        each.__name__: each for each in (framing, init_messages, account_tables, allowlist_entries, timespans, trees)
    }
    if len(sys.argv) == 1:
        print(*targets)
        sys.exit()
    atheris.Setup([sys.argv[0], *sys.argv[2:]], targets[sys.argv[1]])
    atheris.Fuzz()

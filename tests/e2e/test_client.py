"""The `Command` contract, through the blocking client."""

import concurrent.futures
import hashlib
import io
import itertools
import os
import re
import signal
import subprocess
import sys
import threading

import pytest

from capsule_client import (
    Aborted,
    AbortSignal,
    Client,
    ConnectionFailed,
    InvalidParams,
    NotFound,
    OutputEnded,
    OutputOverdue,
    Terminal,
)
from support import eventually, marker, out, processes


def test_observe_gets_all_text_with_characters_whole(capsule):
    seen = {"stdout": [], "stderr": []}
    command = r"seq 50000; printf '\342\202' >&2; sleep 0.05; printf '\254\342' >&2"
    result = capsule.run(command, retain=6, observe=lambda channel, text: seen[channel].append(text))
    assert "".join(seen["stdout"]) == "".join(f"{n}\n" for n in range(1, 50001))
    assert ("".join(seen["stderr"]), result.stderr, result.stdout) == ("€\ufffd", "€\ufffd", "50000\n")


@pytest.mark.parametrize(
    "source",
    [
        lambda: io.BytesIO("é\nb".encode()),
        lambda: io.StringIO("é\nb"),
        lambda: iter(["é", b"", b"\nb"]),
        lambda: "é\nb",
    ],
)
def test_input_follows_stdin_and_then_closes(capsule, source):
    source = source()
    assert out(capsule, ["cat"], stdin="first ", input=source) == "first é\nb"
    assert not getattr(source, "closed", False)


def test_input_is_live(capsule):
    answered = threading.Event()

    def lines():
        yield "one\n"
        assert answered.wait(30)
        yield "two\n"

    assert (
        out(capsule, "read a; echo $a; read b; echo $b", input=lines(), observe=lambda *_: answered.set())
        == "one\ntwo\n"
    )


def test_endless_input_is_taken_no_faster_than_it_is_read(capsule):
    taken = itertools.count()
    endless = (b"x" * 65536 for _ in taken)
    assert out(capsule, "sleep 0.3; head -c 100000 | wc -c", input=endless) == "100000\n"
    assert next(taken) < 1000


def test_a_pipe_is_left_unread_once_the_command_has_ended(capsule):
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as source, open(writing, "wb", buffering=0) as sink:
        before = threading.active_count()
        capsule.run("true", input=source)
        eventually(lambda: threading.active_count() <= before)
        sink.write(b"later")
        assert source.read(5) == b"later"


def test_terminal_streams_replace_stdin_and_are_left_open(capsule):
    streams = Terminal(io.BytesIO(b"typed\xff"), io.BytesIO(), io.StringIO())
    result = capsule.run("cat; echo é >&2", stdin="ignored", input=["ignored"], terminal=streams)
    assert (streams.output.getvalue(), streams.error.getvalue()) == (b"typed\xff", "é\n")
    assert (result.stdout, result.stderr, streams.input.closed) == ("typed\ufffd", "é\n", False)


class Cause(Exception):
    pass


def raising(*_):
    raise Cause


def failing_input(name):
    eventually(lambda: processes("sleep", name))
    yield raising()


@pytest.mark.parametrize("how", ["signal", "observe", "input", "ctrl-c"])
def test_an_interruption_cancels_the_command_and_raises_its_cause(capsule, how):
    name, abort, main = marker(), AbortSignal(), threading.get_ident()

    def interrupt():
        eventually(lambda: processes("sleep", name))
        abort.abort(Cause()) if how == "signal" else signal.pthread_kill(main, signal.SIGINT)

    options = {"signal": {"signal": abort}, "observe": {"observe": raising}, "input": {"input": failing_input(name)}}
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        pytest.raises(KeyboardInterrupt if how == "ctrl-c" else Cause),
    ):
        if how in ("signal", "ctrl-c"):
            pool.submit(interrupt)
        capsule.run(f"echo up; sleep {name}", **options.get(how, {}))
    assert not processes("sleep", name)
    assert capsule.history()[0].failure_details == "it was cancelled"
    assert out(capsule, "echo open") == "open\n"


def test_a_signal_that_has_fired_starts_nothing(capsule):
    abort = AbortSignal()
    abort.abort("too late")
    with pytest.raises(Aborted, match="too late"):
        capsule.run("true", signal=abort)
    assert capsule.history() == []


def test_a_handle_talks_to_a_running_program(capsule):
    command = capsule.spawn(["python3", "-qiu"], input=True)
    command.expect(">>> ")
    command.write("6 * 7\n")
    assert command.expect(re.compile(r"(\d+)\n"))[1] == "42"
    with pytest.raises(TimeoutError, match="42"):
        command.expect("42", timeout=0.05)
    assert command.wait(0).status == "running"
    command.write("print('last')\n", close=True)
    with pytest.raises(OutputEnded, match="last"):
        command.expect("never")
    assert "".join(text for channel, text in command if channel == "stdout") == "42\nlast\n"
    assert b"".join(chunk.data for chunk in command.chunks(3)) == command.read()[3:]
    command.write("dropped")


def test_writes_wait_for_a_pending_command(capsule):
    holder = capsule.spawn("sleep 99", schedule="sequential")
    waiting = capsule.spawn("cat", input=True, schedule="sequential")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        writing = pool.submit(waiting.write, "early", close=True)
        holder.cancel()
        writing.result()
    assert waiting.wait().stdout == "early"
    with pytest.raises(InvalidParams, match="input"):
        capsule.spawn("sleep 99").write("x")


def test_large_input_takes_little_memory(daemon, capsule):
    block, before = os.urandom(2**20), daemon.peak_memory()
    expected = hashlib.sha256()
    for _ in range(150):
        expected.update(block)
    assert out(capsule, ["sha256sum"], input=itertools.repeat(block, 150))[:64] == expected.hexdigest()
    assert daemon.peak_memory() - before < 50e6


def test_a_stalled_observer_costs_neither_memory_nor_time(daemon, capsule):
    command, before = capsule.spawn("read; head -c 200000000 /dev/zero", input=True), daemon.peak_memory()
    with daemon.raw() as stalled:
        stalled.send("commands.attach", commandId=command.id)
        command.write("\n")
        assert command.wait().byte_count == 200_000_000
        assert stalled.receive()["params"]["offset"] == 0
    assert daemon.peak_memory() - before < 50e6


def test_opaque_objects_are_echoed_in_every_result(capsule):
    bound = {"policy_context": {"a": [1, None]}, "snapshot_binding": {}}
    command = capsule.spawn("sleep 99", **bound)
    for result in (command.wait(0), command.cancel(), command.describe().result):
        assert (result.policy_context, result.snapshot_binding) == tuple(bound.values())


def test_one_client_serves_many_threads(capsule):
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda n: out(capsule, "cat", input=[str(n)], schedule="immediate"), range(200))
    assert list(answers) == [str(n) for n in range(200)]


def test_errors_say_what_is_wrong(client, capsule, scratch):
    with pytest.raises(ConnectionFailed, match="absent"), Client(scratch / "absent") as lost:
        lost.info()
    with pytest.raises(NotFound, match="absent"):
        client.capsule("absent").run("cat", input=["x"])
    with pytest.raises(InvalidParams, match="Unicode"):
        capsule.run(["echo", os.fsdecode(b"\xff")])
    with pytest.raises(TypeError, match="deadline"):
        capsule.run("true", deadline=5)


def test_a_program_exits_cleanly_with_its_buffered_input_still_open(daemon, capsule):
    script = "import sys, capsule_client as c; sys.stdin.buffer.readline()"
    script += "; capsule = c.Client(sys.argv[1]).capsule(sys.argv[2])"
    script += "; print(capsule.run('head -n 1', input=sys.stdin).stdout, end='')"
    with subprocess.Popen(
        [sys.executable, "-c", script, daemon.socket, capsule.id], stdin=-1, stdout=-1, bufsize=0
    ) as program:
        program.stdin.write(b"own\nbuffered\n")
        assert (program.stdout.read(), program.wait()) == (b"buffered\n", 0)


def test_deleting_a_capsule_ends_its_observers(client, capsule):
    chunks = client.command(capsule.run("head -c 20000000 /dev/zero").command_id).chunks()
    next(chunks)
    capsule.delete()
    with pytest.raises(NotFound):
        list(chunks)


def test_input_goes_on_from_where_the_caller_stopped_reading_text(capsule):
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write("header\na\nb\n")
    with open(reading) as pipe:
        pipe.readline()
        assert capsule.run(["cat"], input=pipe).stdout == "a\nb\n"


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_in_place_of_text_keep_their_meaning(capsule, kind):
    assert out(capsule, "cat", stdin=kind(b"abc"), input=kind(b"d")) == "abcd"
    assert capsule.spawn("cat", stdin=kind("é".encode())).wait().stdout == "é"
    words = [b"sh", b"-c", b"echo $A $PWD"]
    assert out(capsule, words, variables={b"A": kind(b"a")}, directory=kind(b"/tmp")) == "a /tmp\n"
    with pytest.raises(InvalidParams, match="not valid Unicode"):
        capsule.spawn("cat", stdin=kind(b"\xff"))


def test_a_string_is_not_taken_for_a_list_of_letters(client, capsule):
    attempts = (
        lambda: capsule.add_user("a", "root"),
        lambda: capsule.exec("ls", "-l"),
        lambda: client.start(commands="ls"),
    )
    for attempt in attempts:
        with pytest.raises(InvalidParams, match="takes a list"):
            attempt()


def test_expect_with_no_time_searches_what_is_there(capsule):
    command = capsule.spawn("echo hello; sleep 99")
    eventually(command.read)
    assert command.expect("hello", timeout=0)
    with pytest.raises(OutputOverdue):
        command.expect("hello", timeout=0)

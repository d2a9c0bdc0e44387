import contextlib
import fcntl
import io
import os
import select
import signal
import struct
import subprocess
import termios

import pytest

from capsule_client import Terminal
from support import BIN, eventually, marker, processes


def test_size_resize_and_ctrl_c(any_capsule):
    name = marker()
    script = f"stty -echo; stty size; read; stty size >/dev/tty; echo e >&2; test -O $(tty) && exec sleep {name}"
    command = any_capsule.spawn(script, interactive=True, rows=50, columns=132)
    command.expect("50 132")
    command.resize(20, 60)
    command.write("\n")
    command.expect("e\r\n")
    eventually(lambda: processes("sleep", name))
    command.write("\x03")
    result = command.wait()
    assert (result.stdout, result.stderr, result.signal) == ("50 132\r\n20 60\r\ne\r\n", "", "SIGINT")


@pytest.mark.parametrize(("typed", "count"), [("", 0), ("ab", 2), ("ab\n", 3)])
def test_closing_sends_one_end_of_file(capsule, typed, count):
    command = capsule.spawn("stty -echo; echo ready; wc -c; read line; echo $line", interactive=True)
    command.expect("ready")
    command.write(typed, close=True)
    command.write("more\n")
    assert command.wait().stdout == f"ready\r\n{count}\r\nmore\r\n"


def test_job_control(capsule):
    name, shell = marker(), capsule.spawn(["bash", "--norc"], interactive=True, variables={"PS1": "prompt> "})
    shell.write(f"sleep {name}\n")
    (sleeper,) = eventually(lambda: processes("sleep", name))
    shell.write("\x1a")
    shell.expect("Stopped")
    shell.write("fg\n")
    eventually(lambda: sleeper.status() != "stopped")
    shell.write("\x03")
    shell.expect("prompt> ")
    shell.expect("prompt> ")
    shell.write("exit\n")
    assert shell.wait().exit_code == 130


def test_no_output_is_lost_at_exit(capsule):
    for _ in range(10):
        screen = io.BytesIO()
        capsule.run(["seq", "30000"], interactive=True, terminal=Terminal(output=screen))
        assert screen.getvalue() == b"".join(b"%d\r\n" % n for n in range(1, 30001))


class Screen:
    """The CLI on a terminal of the test's."""

    def __init__(self, argv):
        self.master, self.slave = os.openpty()
        self.resize(33, 111)
        self.settings, self.text = termios.tcgetattr(self.slave), b""
        self.cli = subprocess.Popen(["setsid", "--ctty", *argv], stdin=self.slave, stdout=self.slave, stderr=self.slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, wanted):
        while wanted not in self.text:
            assert select.select([self.master], [], [], 30)[0], self.text
            self.text += os.read(self.master, 4096)

    def close(self):
        self.cli.kill()
        self.cli.wait()
        os.close(self.master)
        os.close(self.slave)


@pytest.mark.parametrize(("ending", "status"), [("exit", 5), ("signal", 143)])
def test_the_cli_follows_the_window_and_restores_the_terminal(daemon, capsule, ending, status):
    with contextlib.closing(Screen([BIN / "capsule", "-H", daemon.socket, "shell", capsule.id])) as screen:
        screen.expect(b"$ ")
        assert not termios.tcgetattr(screen.slave)[3] & termios.ICANON
        os.write(screen.master, b"stty size; until stty size | grep 40.90; do sleep 0.02; done\r")
        screen.expect(b"33 111")
        screen.resize(40, 90)
        screen.expect(b"40 90")
        os.write(screen.master, b"exit 5\r") if ending == "exit" else screen.cli.send_signal(signal.SIGTERM)
        assert screen.cli.wait() == status
        assert termios.tcgetattr(screen.slave) == screen.settings

"""The interpreter that keeps its state."""

import concurrent.futures

import pytest

from archives import busybox
from capsule_client import DeadlineExceeded, SecretMount, Unsupported
from support import eventually


def test_state_streams_values_and_errors(any_capsule):
    run = any_capsule.run_code
    any_capsule.write_file("json.py", "raise SystemExit")
    any_capsule.write_file("mine.py", "SIX = 6")
    result = run("import mine, os, sys\nprint('é', end=''); os.system('echo child >&2'); mine.SIX * 7")
    assert (result.stdout, result.stderr, result.value, result.error) == ("é", "child\n", "42", None)
    assert run("import asyncio\nawait asyncio.sleep(0, _ + 1)").value == "43"
    assert (run("sys.stdin.read()").value, run("None").value) == ("''", None)
    errors = [run(code).error for code in ("def f():\n    1 / 0\nf()", "1 +", "input()", "sys.exit(3)")]
    assert [each.name for each in errors] == ["ZeroDivisionError", "SyntaxError", "EOFError", "SystemExit"]
    assert "1 / 0" in errors[0].traceback
    assert "<string>" not in errors[0].traceback
    assert len(run("print('x' * 5_000_000)").stdout) == 2**20


def test_output_that_looks_like_the_end_of_a_call_does_not_end_it(capsule):
    assert capsule.run_code("print('\\0capsuled-cell x'); print('a' * 10**6); 1").value == "1"


def test_displays(capsule):
    code = "class P:\n  def _repr_png_(self): return b'\\x89'\n  def _repr_html_(self): return '<b>'\ndisplay(1); P()"
    assert capsule.run_code(code).displays == [{"text/plain": "1"}, {"text/html": "<b>", "image/png": b"\x89"}]


def test_a_deadline_keeps_the_state_unless_the_code_will_not_stop(capsule):
    capsule.run_code("import signal, time; kept = 1")
    with pytest.raises(DeadlineExceeded) as overdue:
        capsule.run_code("print('begun'); time.sleep(600)", deadline_ms=200)
    assert (overdue.value.result.stdout, capsule.run_code("kept").value) == ("begun\n", "1")
    capsule.run_code("signal.signal(signal.SIGINT, signal.SIG_IGN)")
    with pytest.raises(DeadlineExceeded) as overdue:
        capsule.run_code("time.sleep(600)", deadline_ms=1)
    assert (overdue.value.result.error.name, capsule.run_code("kept").error.name) == ("InterpreterLost", "NameError")


def test_a_lost_interpreter_is_reported_once_and_replaced(capsule):
    assert "exited with code 3" in capsule.run_code("import os; os._exit(3)").error.message
    pid = capsule.run_code("import os; os.getpid()").value
    capsule.run(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do :; done")
    assert (capsule.run_code("1").error.name, capsule.run_code("1").value) == ("InterpreterLost", "1")


def test_code_runs_once_across_a_restart(own_daemon):
    code = "import os\nn += 1; print('before'); open('begun', 'w').close()\nwhile not os.path.exists('go'): pass\nn"
    with own_daemon.client() as client, concurrent.futures.ThreadPoolExecutor() as pool:
        capsule = client.start()
        capsule.run_code("n = 0")
        running = pool.submit(capsule.run_code, code)
        eventually(lambda: capsule.list_files("."))
        own_daemon.restart()
        capsule.write_file("go", "")
        assert (running.result().stdout, running.result().value, capsule.run_code("n").value) == ("before\n", "1", "1")


def test_secrets_are_masked_and_the_interpreter_keeps_nothing_alive(client):
    client.set_secret("s", "hunter2-hunter2")
    capsule = client.start(secret_mounts=[SecretMount("s", "s", variable="S")], idle_timeout=1)
    result = capsule.run_code("import os; print(os.environ['S']); os.environ['S']")
    assert (result.stdout, result.value, capsule.wait().status) == ("***\n", "'***'", "Finished")
    client.delete_secret("s")
    other = client.start()
    other.run_code("1")
    other.terminate(drain=True)


def test_an_image_with_no_python_is_told_so(client, scratch):
    (scratch / "root.tar").write_bytes(busybox())
    client.import_image("bare", scratch / "root.tar")
    with pytest.raises(Unsupported, match="cannot run Python"):
        client.start(image="bare").run_code("1")


PYPLOT = """
open_figures = {}
def plot(mark): open_figures.setdefault(1, Figure()).marks += mark
def show(): pass
def close(_): open_figures.clear()
def get_fignums(): return list(open_figures)
figure = open_figures.get
class Figure:
    marks = b""
    def savefig(self, file, **_): file.write(self.marks)
"""


def test_each_shown_plot_is_a_picture_of_its_own(capsule):
    capsule.write_file("matplotlib/__init__.py", "")
    capsule.write_file("matplotlib/pyplot.py", PYPLOT)
    result = capsule.run_code("from matplotlib.pyplot import plot, show; plot(b'a'); plot(b'b'); show(); plot(b'c')")
    assert result.displays == [{"image/png": b"ab"}, {"image/png": b"c"}]

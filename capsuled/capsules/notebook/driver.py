"""The program that an image's own Python runs. It gets this text on its input, so it must work from Python 3.8 on.

Each request is a line of JSON. When one is done, both streams get a line with a mark and its id, and that on the
standard output also has the result.
"""

from __future__ import annotations

import ast
import base64
import builtins
import contextlib
import importlib.machinery
import io
import json
import linecache
import os
import signal
import sys
import traceback
import types
import warnings
from typing import Any

MARK = b"\0capsuled-cell "
MEDIA = {
    "html": "text/html",
    "markdown": "text/markdown",
    "latex": "text/latex",
    "json": "application/json",
    "javascript": "application/javascript",
    "svg": "image/svg+xml",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "pdf": "application/pdf",
}
CO_COROUTINE = 0x80


def _ask(value: object, method: str) -> Any:
    """Call one of a value's ways to show itself. As in a notebook, one that fails counts as missing."""
    with contextlib.suppress(Exception):
        shown = getattr(type(value), method)(value)
        return shown[0] if isinstance(shown, tuple) else shown
    return None


def _bundle(value: object) -> dict[str, Any]:
    found = {media: _ask(value, f"_repr_{name}_") for name, media in MEDIA.items()}
    with contextlib.suppress(TypeError, ValueError):
        found.update(_ask(value, "_repr_mimebundle_") or {})
    return {media: content for media, content in found.items() if content is not None}


def _encoded(media: str, content: Any) -> str:
    if isinstance(content, bytes):
        is_binary = media in ("image/png", "image/jpeg", "image/gif", "application/pdf")
        return base64.b64encode(content).decode() if is_binary else content.decode(errors="replace")
    return content if isinstance(content, str) else json.dumps(content, default=repr)


def _text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Notebook:
    def __init__(self) -> None:
        self.module = types.ModuleType("__main__")
        self.displays: list[dict[str, str]] = []
        self.count = 0
        self.is_running = False
        self.loop: Any = None

    def on_interrupt(self, *_: object) -> None:
        if self.is_running:
            raise KeyboardInterrupt

    def show(self, bundle: dict[str, Any]) -> None:
        if bundle:
            self.displays.append({str(media): _text(_encoded(media, each)) for media, each in bundle.items()})

    def display(self, *values: object) -> None:
        for value in values:
            self.show(_bundle(value) or {"text/plain": repr(value)})

    def show_figures(self) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
            pyplot.close("all")
            for figure in figures:
                figure.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
                self.show({"image/png": picture.getvalue()})

    def evaluate(self, tree: Any, name: str, mode: str) -> object:
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(code, vars(self.module))
        if not code.co_flags & CO_COROUTINE:
            return value
        self.loop = self.loop or __import__("asyncio").new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def run(self, code: str) -> str | None:
        """Run code, and return the `repr` of its last expression."""
        self.count += 1
        name = f"<code {self.count}>"
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        tree: Any = compile(code, name, "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        try:
            self.evaluate(tree, name, "exec")
            value = self.evaluate(ast.Expression(last.value), name, "eval") if last else None
            if value is None:
                return None
            vars(self.module)["_"] = value
            self.show(_bundle(value))
            return _text(repr(value))
        finally:
            self.show_figures()

    def answer(self, code: str) -> dict[str, Any]:
        self.displays = []
        result: dict[str, Any] = {"displays": self.displays}
        try:
            try:
                self.is_running = True
                result["value"] = self.run(code)
            finally:
                self.is_running = False
        except BaseException as error:
            frame = error.__traceback__
            while frame and not frame.tb_frame.f_code.co_filename.startswith("<code "):
                frame = frame.tb_next
            text = "".join(traceback.format_exception(type(error), error, frame))
            message = _ask(error, "__str__") or ""
            result["error"] = {"name": type(error).__name__, "message": _text(message), "traceback": _text(text)}
        return result


class PyplotFinder:
    """Has `pyplot.show` end the open figures once it is imported, as in a notebook. Else all plots share one."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook

    def find_spec(self, name: str, path: Any, _target: Any = None) -> Any:
        spec: Any = name == "matplotlib.pyplot" and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(pyplot: Any) -> None:
            execute(pyplot)
            pyplot.show = lambda *_, **__: self._notebook.show_figures()

        spec.loader.exec_module = execute_and_adapt
        return spec


def serve() -> None:
    requests, out, err = open(os.dup(0), "rb"), open(os.dup(1), "wb"), open(os.dup(2), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    notebook, own = Notebook(), os.getpid()
    signal.signal(signal.SIGINT, notebook.on_interrupt)
    sys.modules["__driver__"], sys.modules["__main__"] = sys.modules["__main__"], notebook.module
    sys.path.insert(0, "")
    vars(builtins)["display"] = notebook.display
    sys.meta_path.insert(0, PyplotFinder(notebook))
    os.environ.setdefault("MPLBACKEND", "Agg")
    warnings.filterwarnings("ignore", ".*(non-interactive|non-GUI backend)")
    for line in requests:
        id, code = json.loads(line)
        result = notebook.answer(code)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if os.getpid() != own:
            os._exit(0)
        for file, rest in ((err, ""), (out, json.dumps(result, ensure_ascii=False))):
            file.write(MARK + f"{id}{rest}\n".encode())
            file.flush()


if __name__ == "__main__":
    serve()

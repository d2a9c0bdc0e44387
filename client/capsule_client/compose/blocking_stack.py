"""`Stack`, which is `AsyncStack` for the blocking client."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Self

import anyio

from ..blocking import Capsule, Client
from ..client import AsyncClient
from .loading import Project
from .stack import AsyncStack


def _blocking[T, **P](
    method: Callable[Concatenate[AsyncStack, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Stack, /, *arguments: P.args, **options: P.kwargs) -> T:
        return self.run(lambda: method(self.inner, *arguments, **options))

    return call


class Stack:
    __doc__ = AsyncStack.__doc__

    def __init__(self, client: Client, project: Project, **options: Any) -> None:
        """Take the options of `AsyncStack`."""
        self._client = client
        self._session = client.inner._session
        self.inner = AsyncStack(self._new_client(), project, **options)
        self.name = self.inner.name
        self.ports = self.inner.ports

    def _new_client(self) -> AsyncClient:
        return AsyncClient(self._session.dialer, reconnect_seconds=self._session.reconnect_seconds)

    def run[T](self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run work with `inner` in an event loop of its own, since services start side by side."""
        try:
            return anyio.run(work)
        finally:
            self.inner.client._session.drop_idle()

    def __enter__(self) -> Self:
        self.run(self.inner.__aenter__)
        return self

    def __exit__(self, *_: object) -> None:
        self.run(self.inner.__aexit__)

    def service(self, name: str) -> Capsule:
        """Return a handle on a service's capsule, in which to run commands."""
        return self._client.capsule(self.run(lambda: self.inner.service(name)).id)

    ps = _blocking(AsyncStack.ps)
    logs = _blocking(AsyncStack.logs)
    build = _blocking(AsyncStack.build)
    up = _blocking(AsyncStack.up)
    set_allow = _blocking(AsyncStack.set_allow)
    stop = _blocking(AsyncStack.stop)
    down = _blocking(AsyncStack.down)

"""Keeping the launcher's pages shared with its forks. A fork gets its own copy of each page that it writes to."""

import ctypes
import gc
import itertools
import sys
import types

# Python keeps objects up to this size in pools, each for one size.
SMALL_BYTES = 512
POOL_BYTES = 16384
MOST_PLUGS = 20_000
LARGE_PLUGS = 4000
_plugs: list[bytes] = []


def _make_all_immortal() -> None:
    """Give every object a reference count that never changes, as `None` has. No public call does that."""
    # By address: a variable that held the object would lower its count afterwards, and each fork raise it again.
    for address in map(id, _all_objects()):
        ctypes.pythonapi._Py_SetImmortal(ctypes.c_void_p(address))


def _all_objects() -> list[object]:
    """List every object that the garbage collector tracks, and all that those refer to."""
    pending = gc.get_objects()
    found = {}
    while pending:
        if id(item := pending.pop()) not in found:
            found[id(item)] = item
            pending += gc.get_referents(item)
            # `get_referents` leaves these out.
            if isinstance(item, types.CodeType):
                pending += item.co_consts, item.co_names, item.co_name, item.co_qualname
            elif isinstance(item, dict):
                pending += item
            elif isinstance(item, type):
                pending += vars(item).values()
    return list(found.values())


def _plug_pools(size: int) -> None:
    """Fill the gaps in the allocator's pools for one size, so that the next object of that size begins a page.

    A whole pool that is filled in a row shows that no gap is left.
    """
    plugs = map(bytes, itertools.repeat(size - sys.getsizeof(b""), MOST_PLUGS))
    for _, pool in itertools.groupby(plugs, lambda plug: id(plug) // POOL_BYTES):
        before = len(_plugs)
        _plugs.extend(pool)
        if len(_plugs) - before >= POOL_BYTES // size - 1:
            return


def share_with_forks() -> None:
    """Arrange the heap so that forks write to few of its pages. What exists now is never freed.

    Collections, and most of all reference counts, would otherwise write to all of it.
    """
    gc.collect()
    # Debugging and free-threaded builds count in other ways.
    if not sys.abiflags:
        _make_all_immortal()
        gc.collect()
    gc.freeze()
    # A fork would write to each name that it pushes out of the cache of attributes.
    sys._clear_internal_caches()
    # New objects would otherwise go into the gaps that imports have left, a few on each page.
    # Filling those saves a quarter of an idle capsule's memory.
    _plugs.extend(bytes(SMALL_BYTES) for _ in range(LARGE_PLUGS))
    for size in range(SMALL_BYTES, 32, -16):
        _plug_pools(size)

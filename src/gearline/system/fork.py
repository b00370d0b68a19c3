"""Repairs state in a forked child, which has none of its parent's other threads and may inherit their locks held."""

from __future__ import annotations

import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

_owners: weakref.WeakValueDictionary[tuple[int, Callable[..., Any]], object] = weakref.WeakValueDictionary()


def after_fork(callback: Callable[[], object]) -> None:
    """Has each forked child call `callback`. A method does not keep its object alive, and ends with it."""
    if isinstance(callback, types.MethodType):
        _owners[id(callback.__self__), callback.__func__] = callback.__self__
    elif sys.platform != "win32":  # which has no fork
        os.register_at_fork(after_in_child=callback)


def hold_across_fork(lock: threading.Lock) -> None:
    """Makes a fork wait for the lock, so that a child never inherits work that is half done under it."""
    if sys.platform != "win32":
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _call_methods() -> None:
    for (_, method), owner in list(_owners.items()):
        method(owner)


after_fork(_call_methods)

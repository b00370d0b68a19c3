"""The limits that control groups, and so containers, put on this process."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from gearline.system.linux.proc import read

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")

# The files that hold a limit, and how much of it is used. Version 2 limits swap alone, and version 1 with memory.
_MEMORY = ("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")
_SWAP = "memory.swap.max", "memory.swap.current"
_MEMORY_AND_SWAP = "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"
_NO_LIMIT = 1 << 62  # version 1 writes a number above this, and version 2 "max"


def memory_left(free_swap: int = 0) -> int | None:
    """The bytes that the process can still fill before one of its groups is out of memory, or None without a limit.

    What a group uses includes its cache of files, which Linux gives up before it kills anything.
    """
    groups, rooms = list(_groups("memory")), []
    swap = min([free_swap, *(room for group in groups if (room := _room(group, *_SWAP)) is not None)])
    for group in groups:
        found = [room + swap for names in _MEMORY if (room := _room(group, *names)) is not None]
        if found:
            if (both := _room(group, *_MEMORY_AND_SWAP)) is not None:
                found.append(both)
            rooms.append(max(min(found) + _file_cache(group), 0))
    return min(rooms, default=None)


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the process may use, or None without a limit."""
    quotas = []
    for group in _groups("cpu"):
        setting = read(group / "cpu.max") or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        quota, _, period = setting.partition(" ")
        if quota.isdigit() and period.isdigit():  # no limit is "max" in version 2, and -1 in version 1
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def membership() -> str:
    """Names the process's groups, in a text that is equal for the processes of one group."""
    return read(_MEMBERSHIP)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, all of whose limits apply."""
    for line in membership().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / controller if controllers else _ROOT
            relative = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _room(group: Path, limit_name: str, use_name: str) -> int | None:
    limit = read(group / limit_name)
    if not limit.isdigit() or int(limit) > _NO_LIMIT:
        return None
    return int(limit) - int(read(group / use_name) or 0)


def _file_cache(group: Path) -> int:
    """The bytes of cached files. Version 1 counts the groups below only in fields that start with "total_"."""
    fields = dict(line.split() for line in read(group / "memory.stat").splitlines())
    return sum(int(fields.get(f"total_{name}", fields.get(name, 0))) for name in ("active_file", "inactive_file"))

"""The limits that control groups, and so containers, put on this process."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def memory_limit() -> int | None:
    """In bytes, or None without a limit."""
    limits = [_read(group / name) for group in _groups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the process may use, or None without a limit."""
    quotas = []
    for group in _groups("cpu"):
        setting = (
            _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        )
        quota, _, period = setting.partition(" ")
        if quota.isdigit() and period.isdigit():  # no limit is "max" in version 2, and -1 in version 1
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def membership() -> str:
    """A text that is equal for the processes of one group."""
    return _read(_MEMBERSHIP)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, all of whose limits apply."""
    for line in membership().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _ROOT / controller if controllers else _ROOT
            relative = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

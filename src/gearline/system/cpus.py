"""Which kind of CPU this is, and how many the process may use. Every pool of threads takes its size from here."""

from __future__ import annotations

import functools
import math
import sys
from contextlib import AbstractContextManager

from gearline.system import host_system

if sys.platform == "win32":
    from gearline.system.windows import cpus as _host
else:
    from gearline.system.linux import cpus as _host

_ATOM_SPEED = 0.4  # of Intel's efficiency cores beside its others, in vector arithmetic
_EFFICIENCY_SPEED = 0.75  # of the fastest core's, below which a core counts as an efficiency core
_LEAST_GAIN = 0.5  # that such cores must add in all, since each task waits for its slowest chunk


def host_architecture() -> str:
    """The processor's instruction set, by Linux's name."""
    host_system()
    return _host.architecture()


@functools.cache
def host_features() -> frozenset[str]:
    """What this processor and its operating system support, by Linux's names."""
    host_system()
    return _host.features()


@functools.cache
def is_amd() -> bool:
    return _host.vendor() == "AuthenticAMD"


def processor_name() -> str:
    """A text that tells one kind of processor from another."""
    return _host.processor_name()


def l2_bytes() -> int:
    """The size of a core's L2 cache, or 0 if the system does not say, as some virtual machines do not."""
    return _host.l2_bytes()


def allowed_cpus() -> set[int]:
    """The numbers of the CPUs on which this process's threads may run."""
    host_system()
    return _host.allowed_cpus()


def unpinned() -> AbstractContextManager[None]:
    """Threads that start in this block may run on all allowed CPUs, even if their creator may not."""
    return _host.unpinned()


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the process may use, or None without a limit."""
    return _host.quota()


def quota_group() -> str:
    """A text that is equal for the processes of a machine that share one quota."""
    return _host.quota_group()


def usable_cpus() -> int:
    """The CPUs that this process may run on, or fewer if its control group has not the time to fill them."""
    cpus = len(allowed_cpus())
    return max(1, min(cpus, math.ceil(cpu_quota() or cpus)))


def default_threads() -> int:
    """The threads that one run uses unless told otherwise."""
    return min(usable_cpus(), useful_cores(frozenset(allowed_cpus())))


@functools.cache
def useful_cores(cpus: frozenset[int]) -> int:
    """The cores among these CPUs that make a run faster.

    Siblings share a core's vector units and caches, and count once. Efficiency cores count only where they are a large
    part of the machine. Where the system does not say, each CPU is a core, and all are equal.
    """
    speeds = _host.core_speeds(cpus, _ATOM_SPEED)
    fast = [speed for speed in speeds if speed >= _EFFICIENCY_SPEED * max(speeds)]
    return len(speeds) if sum(speeds) >= (1 + _LEAST_GAIN) * sum(fast) else len(fast)

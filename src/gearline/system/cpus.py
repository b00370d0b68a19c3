"""Which kind of CPU this is, and how many the process may use. Every pool of threads takes its size from here."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gearline.system import cgroup, proc

_OPENMP_SETTINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_OPENMP_LIBRARY = r"/.*/lib(?:gomp|iomp5|omp)[^/]*"
_DEVICES = Path("/sys/devices")
_L2_SIZE = _DEVICES / "system/cpu/cpu0/cache/index2/size"

_ATOM_SPEED = 0.4  # of Intel's efficiency cores beside its others, in vector arithmetic
_EFFICIENCY_SPEED = 0.75  # of the fastest core's, below which a core counts as an efficiency core
_LEAST_GAIN = 0.5  # that such cores must add in all, since each task waits for its slowest chunk


@functools.cache
def host_features() -> frozenset[str]:
    """What this processor and its operating system support, by Linux's names."""
    about = proc.fields("/proc/cpuinfo")
    return frozenset(about.get("flags", about.get("Features", "")).split())


@functools.cache
def is_amd() -> bool:
    return proc.fields("/proc/cpuinfo").get("vendor_id") == "AuthenticAMD"


def processor_name() -> str:
    """A text that tells one kind of processor from another."""
    about = proc.fields("/proc/cpuinfo")
    return " ".join(about.get(field, "") for field in ("model name", "cpu family", "model", "CPU part")).strip()


def l2_bytes() -> int:
    """The size of a core's L2 cache, or 0 if the system does not say, as some virtual machines do not."""
    size = proc.read(_L2_SIZE).removesuffix("K")
    return int(size) << 10 if size.isdecimal() else 0


def usable_cpus() -> int:
    """The CPUs that this process may run on, or fewer if its control group has not the time to fill them."""
    cpus = len(allowed_cpus())
    return max(1, min(cpus, math.ceil(cgroup.cpu_quota() or cpus)))


def default_threads() -> int:
    """The threads that one run uses unless told otherwise."""
    return min(usable_cpus(), useful_cores(frozenset(allowed_cpus())))


@functools.cache
def useful_cores(cpus: frozenset[int]) -> int:
    """The cores among these CPUs that make a run faster.

    Siblings share a core's vector units and caches, and count once. Efficiency cores count only where they are a large
    part of the machine. Where the system does not say, each CPU is a core, and all are equal.
    """
    atoms, speeds = _cpu_list(_DEVICES / "cpu_atom/cpus"), {}
    for cpu in cpus:
        folder = _DEVICES / f"system/cpu/cpu{cpu}"
        core = min(_cpu_list(folder / "topology/thread_siblings_list"), default=cpu)
        if atoms:
            speeds[core] = _ATOM_SPEED if cpu in atoms else 1
        else:
            speeds[core] = int(capacity) if (capacity := proc.read(folder / "cpu_capacity")).isdecimal() else 1
    fast = [speed for speed in speeds.values() if speed >= _EFFICIENCY_SPEED * max(speeds.values())]
    return len(speeds) if sum(speeds.values()) >= (1 + _LEAST_GAIN) * sum(fast) else len(fast)


def _cpu_list(path: Path) -> set[int]:
    """Reads a list such as "0-3,8"."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", proc.read(path))
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def allowed_cpus() -> set[int]:
    """The calling thread's affinity, unless OpenMP has narrowed it.

    When told to bind its threads, OpenMP divides the process's CPUs into *places* and pins the main thread to the
    first, as soon as a library such as PyTorch is imported. That says nothing about where other threads may run.
    """
    own = os.sched_getaffinity(0)
    for places in _openmp_places() if any(name in os.environ for name in _OPENMP_SETTINGS) else ():
        if own in places:
            return own.union(*places)
    return own


@contextmanager
def unpinned() -> Iterator[None]:
    """Threads that start in this block may run on all allowed CPUs. They inherit the affinity of their creator."""
    own, allowed = os.sched_getaffinity(0), allowed_cpus()
    if own == allowed:
        yield
        return
    try:
        os.sched_setaffinity(0, allowed)
        yield
    finally:
        os.sched_setaffinity(0, own)


def _openmp_places() -> Iterator[list[set[int]]]:
    """The places of each OpenMP library that is loaded. Wheels bring their own copies."""
    with suppress(OSError, AttributeError):  # a library that is gone, or from before OpenMP 4.5
        for path in {file for _, _, file in proc.mappings() if re.fullmatch(_OPENMP_LIBRARY, file)}:
            library, places = ctypes.CDLL(path, os.RTLD_NOLOAD), []
            for place in range(library.omp_get_num_places()):
                cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cpus)
                places.append(set(cpus))
            yield places

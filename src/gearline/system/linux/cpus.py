"""What Linux says about the processor, and about the CPUs that this process may use."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gearline.system.linux import cgroup, proc

_OPENMP_SETTINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_OPENMP_LIBRARY = r"/.*/lib(?:gomp|iomp5|omp)[^/]*"
_DEVICES = Path("/sys/devices")
_L2_SIZE = _DEVICES / "system/cpu/cpu0/cache/index2/size"


def architecture() -> str:
    return platform.machine()


def features() -> frozenset[str]:
    about = proc.fields("/proc/cpuinfo")
    return frozenset(about.get("flags", about.get("Features", "")).split())


def vendor() -> str:
    return proc.fields("/proc/cpuinfo").get("vendor_id", "")


def processor_name() -> str:
    about = proc.fields("/proc/cpuinfo")
    return " ".join(about.get(field, "") for field in ("model name", "cpu family", "model", "CPU part")).strip()


def l2_bytes() -> int:
    size = proc.read(_L2_SIZE).removesuffix("K")
    return int(size) << 10 if size.isdecimal() else 0


def quota() -> float | None:
    return cgroup.cpu_quota()


def quota_group() -> str:
    return cgroup.membership()


def core_speeds(cpus: frozenset[int], small_core: float) -> list[float]:
    """The relative speed of each core that has one of these CPUs. `small_core` is that of an efficiency core."""
    atoms, speeds = _cpu_list(_DEVICES / "cpu_atom/cpus"), dict[int, float]()
    for cpu in cpus:
        folder = _DEVICES / f"system/cpu/cpu{cpu}"
        core = min(_cpu_list(folder / "topology/thread_siblings_list"), default=cpu)
        if atoms:
            speeds[core] = small_core if cpu in atoms else 1
        else:
            speeds[core] = int(capacity) if (capacity := proc.read(folder / "cpu_capacity")).isdecimal() else 1
    return list(speeds.values())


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

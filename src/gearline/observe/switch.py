"""What profiles and dumps are switched on for, and the lock under which any thread may do that."""

from __future__ import annotations

import threading
from typing import Protocol

from gearline.program.record import Program
from gearline.runtime.executor import RunHook
from gearline.system.fork import hold_across_fork


class Watched(Protocol):
    """An executor, or a session's graph. Each run reads `hook` once, as it starts."""

    @property
    def program(self) -> Program: ...
    @property
    def hook(self) -> RunHook | None: ...
    @hook.setter
    def hook(self, hook: RunHook | None) -> None: ...


switching = threading.Lock()  # held from reading a hook until it is set
hold_across_fork(switching)

"""What calibration and tuning need of the models that they compile to measure."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from gearline.compiler.options import Options
from gearline.observe.profile import Profile
from gearline.program.record import Program
from gearline.runtime.state import State

Feeds = Mapping[str, Any]


class Trial(AbstractContextManager[Any], Protocol):
    @property
    def program(self) -> Program: ...
    def run(self, feeds: Feeds, *, state: State) -> dict[str, Any]: ...
    def new_state(self) -> State: ...
    def profile(self) -> AbstractContextManager[Profile]: ...


Build = Callable[[Options], Trial]

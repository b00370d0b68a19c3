"""The pool of cache pages: who uses each, and which hold the start of a text that may come again."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from gearline.program.steps import PAGE

# A full page is known by its tokens and by the number that stands for all tokens before them. No number is used twice.
_Key: TypeAlias = tuple[int, tuple[int, ...]]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass
class Holding:
    """The pages of one conversation, in order. The first `named` are full, and `prefix` stands for their tokens."""

    pages: list[int] = field(default_factory=list)
    named: int = 0
    prefix: int = 0

    def key(self, tokens: Sequence[int]) -> _Key:
        return self.prefix, tuple(tokens[self.named * PAGE : (self.named + 1) * PAGE])


class Pages:
    """Hands out the numbers of pages. A full one that nobody uses is kept until there is no other, oldest first."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        self._untouched = 0  # pages from here on take no memory yet
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._known: dict[_Key, tuple[int, int]] = {}  # the page, and the number of the text to its end
        self._keys: dict[int, _Key] = {}
        self._prefixes = itertools.count(1)

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    def grow(self, holding: Holding, tokens: int) -> bool:
        """Adds empty pages until the holding has room for this many tokens, or else says False and adds none."""
        if (missing := pages_for(tokens) - len(holding.pages)) > self.available:
            return False
        for _ in range(missing):
            holding.pages.append(page := self._empty_page())
            self._users[page] = 1
        return True

    def reuse(self, holding: Holding, tokens: Sequence[int], limit: int) -> int:
        """Adds the known pages that continue the holding within `limit` tokens. Gives how many tokens they hold."""
        before = holding.named
        while len(holding.pages) == holding.named < limit // PAGE and (found := self._known.get(holding.key(tokens))):
            page, holding.prefix = found
            holding.pages.append(page)
            holding.named += 1
            self._users[page] = self._users.get(page, 0) + 1
            self._idle.pop(page, None)
        return (holding.named - before) * PAGE

    def publish(self, holding: Holding, tokens: Sequence[int], stored: int) -> None:
        """Lets others reuse the pages that the first `stored` tokens fill."""
        while holding.named < stored // PAGE:
            if (key := holding.key(tokens)) not in self._known:
                self._known[key] = holding.pages[holding.named], next(self._prefixes)
                self._keys[holding.pages[holding.named]] = key
            holding.prefix = self._known[key][1]
            holding.named += 1

    def release(self, holding: Holding) -> None:
        for page in reversed(holding.pages):  # so that a text loses its end before its start
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        holding.pages, holding.named, holding.prefix = [], 0, 0

    def forget(self) -> None:
        """Trusts no page's contents any more."""
        self._free += self._idle
        for table in (self._idle, self._known, self._keys):
            table.clear()

    def _empty_page(self) -> int:
        if self._free:
            return self._free.pop()
        if self._untouched < self.count:
            self._untouched += 1
            return self._untouched - 1
        page, _ = self._idle.popitem(last=False)
        del self._known[self._keys.pop(page)]
        return page

"""The limits that keep a server's memory bounded."""

from __future__ import annotations

from dataclasses import dataclass

from gearline.validation import checked_count


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a server refuses at once.

    Attributes:
        body_bytes: The size of a request's body, also after decompression. More gives 413.
        texts: The texts or documents of one request. More give 400.
        tokens: The tokens of one request, over all its texts. More give 400.
        queue: The requests that one model has waiting or running. One more gives 429.
        pending_bytes: The bodies and the expected results of all requests that are not yet answered. More gives 429.
    """

    body_bytes: int = 16 << 20
    texts: int = 2048
    tokens: int = 300_000
    queue: int = 1024
    pending_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checked_count(name, value)

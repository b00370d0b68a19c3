"""Authenticated encryption of whole files, in chunks, with AES-256-GCM. docs/file-format.md gives the layout.

Each file has a random salt, and so a key of its own. A chunk's nonce is its number, and the header, which holds the
length, is authenticated with every chunk. So no chunk can be changed, moved, dropped or taken from another file.
"""

from __future__ import annotations

import hmac
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

from gearline.errors import InvalidFile, InvalidOption, Unsupported
from gearline.system import memory
from gearline.system.reading import Buffer, OpenFile

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

Bytes: TypeAlias = bytes | bytearray | memoryview

MAGIC = b"GEARLOCK"
KEY_BYTES = 32

_VERSION = 1
_CHUNK, _TAG = 1 << 20, 16
_HEADER = struct.Struct("<8sI Q 32s 16s")  # the magic, the version, the plain size, the salt and the key's check

# While it is set, the caches on disk encrypt their entries with it, and so does all that is compiled meanwhile.
secret: ContextVar[bytes | None] = ContextVar("secret", default=None)


@contextmanager
def keeping_secret(value: bytes | None) -> Iterator[None]:
    """Sets `secret` for a block. None leaves it as it is."""
    token = secret.set(value or secret.get())
    try:
        yield
    finally:
        secret.reset(token)


def checked_key(key: object) -> bytes | None:
    """Validates the option `key`. The error never shows it."""
    if key is None:
        return None
    if not isinstance(key, Bytes) or len(bytes(key)) != KEY_BYTES:
        given = f"has {len(bytes(key))}" if isinstance(key, Bytes) else f"is a {type(key).__name__}"
        raise InvalidOption(f"key must be {KEY_BYTES} bytes, as from os.urandom(32), but {given}.", option="key")
    _cipher(bytes(key))  # says now if the package is missing
    return bytes(key)


def derived(key: bytes, purpose: bytes) -> bytes:
    """Another key, from which neither this one nor that for another purpose can be found."""
    return hmac.digest(key, purpose, "sha256")


def secret_for(key: bytes | None) -> bytes | None:
    """The key for the copies that Gearline makes of a file with this key. Only that one stays in memory."""
    return key and derived(key, b"copies")


def encrypted(parts: Sequence[Bytes], key: bytes) -> Iterator[bytes]:
    """The bytes of the encrypted file whose contents are these parts, piece by piece."""
    salt = os.urandom(32)
    cipher = _cipher(derived(key, b"contents" + salt))
    yield (header := _HEADER.pack(MAGIC, _VERSION, sum(map(len, parts)), salt, _check(key, salt)))
    for number, chunk in enumerate(_chunks(parts)):
        yield cipher.encrypt(_nonce(number), chunk, header)


def header_of(file: OpenFile | Buffer) -> bytes | None:
    """The header, if the file is encrypted. No two files have the same."""
    file.read_into(header := memoryview(bytearray(min(file.size, _HEADER.size))), 0)
    return bytes(header) if header[: len(MAGIC)] == MAGIC else None


def decrypted(file: OpenFile | Buffer, key: bytes) -> memoryview:
    """A file's contents in new, page-aligned memory, once every byte of them is authenticated."""

    def refusal(problem: str) -> InvalidFile:
        return InvalidFile(f"{file.subject} {problem}", path=file.subject)

    if (header := header_of(file)) is None:  # or anyone could put a plain file of their own in its place
        raise refusal("is not encrypted, so the key cannot vouch for it. If you trust it, load it without a key.")
    if len(header) < _HEADER.size:
        raise refusal("is truncated within its header. Copy it again.")
    _, version, size, salt, check = _HEADER.unpack(header)
    if version != _VERSION:
        raise refusal(f"has encryption version {version}, and this release reads {_VERSION}. Upgrade Gearline.")
    if not hmac.compare_digest(check, _check(key, salt)):
        raise refusal("was encrypted with another key, or its header has been changed.")
    starts = range(0, max(size, 1), _CHUNK)
    if file.size != (whole := _HEADER.size + size + _TAG * len(starts)):
        raise refusal(f"has been cut or changed: it has {file.size:,} bytes, and its header says {whole:,}.")

    cipher = _cipher(derived(key, b"contents" + salt))
    from cryptography.exceptions import InvalidTag

    plain, room = memory.allocate(size), memoryview(bytearray(min(size, _CHUNK) + _TAG))
    for number, start in enumerate(starts):
        length, offset = min(size - start, _CHUNK), _HEADER.size + start + number * _TAG
        file.read_into(chunk := room[: length + _TAG], offset)
        try:
            plain[start : start + length] = cipher.decrypt(_nonce(number), chunk, header)
        except InvalidTag:
            raise refusal(f"has been changed or damaged: the chunk at byte {offset:,} is not authentic.") from None
    return plain


def _chunks(parts: Iterable[Bytes]) -> Iterator[bytes]:
    """The parts, joined and cut anew. Empty contents have one empty chunk, which authenticates the header."""
    pending = bytearray()
    for part in parts:
        rest = memoryview(part)
        while rest:
            if len(pending) == _CHUNK:
                yield bytes(pending)
                pending.clear()
            pending += rest[: (taken := _CHUNK - len(pending))]
            rest = rest[taken:]
    yield bytes(pending)


def _check(key: bytes, salt: bytes) -> bytes:
    """Tells a wrong key from a changed chunk."""
    return derived(key, b"check" + salt)[:16]


def _nonce(number: int) -> bytes:
    return number.to_bytes(12, "little")


def _cipher(key: bytes) -> AESGCM:
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    except ImportError as error:
        message = "Encrypted files need the package cryptography: pip install 'gearline[crypto]'"
        raise Unsupported(message, missing=["cryptography"]) from error
    return AESGCM(key)

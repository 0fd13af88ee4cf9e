"""The `ar` format, with the index of symbols that GNU linkers need."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

MAGIC = b"!<arch>\n"
HEAD_BYTES = 60  # before each member


@dataclass(frozen=True)
class Member:
    """One object file in an archive."""

    name: str  # of up to 15 characters
    content: bytes
    symbols: Sequence[str]  # that it defines


def archive(members: Sequence[Member]) -> bytes:
    entries = [_entry(f"{member.name}/", member.content) for member in members]
    names = b"".join(symbol.encode() + b"\0" for member in members for symbol in member.symbols)
    count = sum(len(member.symbols) for member in members)
    offsets, at = [], len(MAGIC) + len(_entry("/", bytes(4 + 4 * count) + names))
    for member, entry in zip(members, entries, strict=True):
        offsets += [at] * len(member.symbols)
        at += len(entry)
    index = struct.pack(f">{1 + count}I", count, *offsets) + names
    return b"".join([MAGIC, _entry("/", index), *entries])


def member_names(content: bytes) -> list[str]:
    """The names of an archive's members, without its index. Empty if it is no archive."""
    names, at = [], len(MAGIC)
    while content.startswith(MAGIC) and (head := content[at : at + HEAD_BYTES]):
        name, size = head[:16].rstrip(b"/ "), head[48:58].strip()
        if not size.isdigit():
            return []
        if name:
            names.append(name.decode(errors="replace"))
        at += HEAD_BYTES + int(size) + int(size) % 2
    return names


def _entry(name: str, content: bytes) -> bytes:
    """A member with its header. It has no date or owner, so that builds are reproducible."""
    head = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(content):<10}`\n"
    return head.encode() + content + b"\n" * (len(content) % 2)

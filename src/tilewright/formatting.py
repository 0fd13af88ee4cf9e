"""Formats figures and names for a terminal or a page, and hides passwords."""

import re
from collections.abc import Mapping

_SCHEME = r"[a-zA-Z][\w+.-]*:"
# The forms of a password in an address. The first group of each is the part before it.
_PASSWORDS = tuple(
    re.compile(pattern, re.IGNORECASE | re.VERBOSE)
    for pattern in (
        # user:PASSWORD@host, with a scheme, part of one, or none
        r"(?<!\S) ( (?> [^\s:]* :// | ) [^\s:]* : ) \S+ (?=@)",
        # scheme://user;PASSWORD@host, with another separator in place of the colon
        r"( :// [\w.+-]+ (?:[;,=&/@]|%3A) ) \S+ (?=@)",
        # password=PASSWORD, as in libpq, ODBC, JDBC, YAML and JSON
        r"""( (?:password|passwd|passphrase|pwd) ["']? \s* (?:[=:]|%3D) \s* )
            (?: '[^']*' | "[^"]*" | \S+? (?= :?\s | $ ) )""",
        # host:port:database:user:PASSWORD, as in ~/.pgpass
        r"(?<!\S) ( [^\s:]+ : (?:\d{4,5}|\*) : [^\s:]+ : [^\s:]+ : ) \S+",
    )
)


def is_url(text: str) -> bool:
    return bool(re.match(f"{_SCHEME}//", text))


def holds_password(value: str) -> bool:
    """Whether one argument or setting looks like an address with a password, however mistyped."""
    joined = re.sub(r"\s+(?!@)", "", value)  # a password may have spaces
    url_without_host = re.match(rf"{_SCHEME}/+[^/:\[]*:(?!\d{{0,5}}(?:[/?]|$))", joined)
    return bool(url_without_host) or any(pattern.search(joined) for pattern in _PASSWORDS)


def without_passwords(text: str) -> str:
    """A message, with *** for each password in it.

    In a sentence it is unclear where a password with spaces ends, so this is only a second line of
    defence. A value for which `holds_password` is true should not be quoted at all.
    """
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    return text


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "us")
    number = value * scale
    return f"{number:.{2 if number < 10 else 1 if number < 100 else 0}f} {unit}"


def gain(best: float | None, fallback: float | None) -> str:
    return f"{fallback / best:.2f}x" if best and fallback else "-"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def by_kind(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())


def platform_name(target: str, threads: int, gpu: bool) -> str:
    return target if gpu else f"{target}, {counted(threads, 'thread')}"

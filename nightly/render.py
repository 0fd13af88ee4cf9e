"""Renders the Jinja templates. Every value is escaped, so a name from a model stays text."""

import html
import re

import jinja2
from markupsafe import Markup

from tilewright import formatting
from tilewright.db.summary import layers_in_formats
from tilewright.files import FileKind
from tilewright.nightly.manifest import ReleaseAccuracy
from tilewright.runtime.manifest import is_for_gpu


def render(template: str, **values: object) -> str:
    is_html = template.endswith(".html")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tilewright.nightly"),
        autoescape=is_html,
        finalize=_plain if is_html else _markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "seconds": formatting.seconds,
        "gain": formatting.gain,
        "counted": formatting.counted,
        "platform": _platform,
        "span": _duration,
        "error": error_of_budget,
        "formats": layers_in_formats,
    }
    return environment.get_template(template).render(values)


def page_kind(name: str, content: str) -> FileKind:
    """A kind of HTML page, whose main part starts as the regular expression `content` says."""
    head = r"<!DOCTYPE html>(?s:.*?)<title>Tilewright: (?s:.*?)<main>\s*"
    return FileKind.starting_with(name, head + content)


REPORT_PAGE = page_kind("a report", "<h1>Tuning report</h1>")


def error_of_budget(accuracy: ReleaseAccuracy | None) -> str:
    return f"{accuracy.error:.2g} of {accuracy.max_error:g}" if accuracy else "-"


def _plain(value: object) -> str:
    if isinstance(value, Markup):  # what a macro has made
        return value
    return "\n".join(map(formatting.printable, str(value).split("\n")))


def _markdown(value: object) -> str:
    text = html.escape(" ".join(_plain(value).split()), quote=False)
    # An underscore inside a word is no markup.
    return re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _platform(target: str | None, threads: int | None) -> str:
    name = target or "native"
    return formatting.platform_name(name, threads, is_for_gpu(name)) if threads else name


def _duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return (
        f"{hours} h {minutes} min"
        if hours
        else f"{minutes} min"
        if seconds >= 120
        else f"{seconds:.0f} s"
    )

"""Checks of the command line that Typer does not make: repeated flags, and stray passwords."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from tilewright.arguments import refuse_passwords
from tilewright.errors import InputError
from tilewright.formatting import holds_password, without_passwords

# These take a file, an address or the names of tensors, and are checked where they are read.
FREE_TEXT_OPTIONS = (
    "output",
    "outputs",
    "inputs",
    "tuning_log",
    "cluster",
    "input_shapes",
    "state",
    "start_at",
    "stop_at",
    "size_bound",
)


class Command(TyperCommand):
    """A command that refuses two values for one flag, where Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, values in self._given_values(ctx, args):
            flag = " or ".join(option.opts)
            if option.name not in FREE_TEXT_OPTIONS:
                refuse_passwords({flag: values})
            if not option.multiple and len(set(values)) > 1:
                raise InputError(f"{flag} is given {len(values)} times, and takes one. Keep one.")
        return super().parse_args(ctx, args)

    def _given_values(self, ctx: Any, args: list[str]) -> list[tuple[TyperOption, list[str]]]:
        """Each option that takes a value, with all that it was given."""
        options = [p for p in self.params if isinstance(p, TyperOption) and not p.is_flag]
        parser = self.make_parser(ctx)
        for repeatable in map(copy.copy, options):
            repeatable.multiple = True
            repeatable.add_to_parser(parser, ctx)  # in place of the original
        values, _, _ = parser.parse_args(list(args))
        return [(option, values.get(option.name or "", [])) for option in options]


class CommandGroup(TyperGroup):
    """The top command, whose usage errors do not quote an address with a password."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["words"] = list(args)
        with _hiding_passwords(ctx.meta["words"]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _hiding_passwords(ctx.meta["words"]):
            return super().invoke(ctx)


@contextmanager
def _hiding_passwords(words: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(message := getattr(error, "message", None), str):  # a usage error
            for word in sorted(_secret_words(words), key=len, reverse=True):
                for form in (word, repr(word)[1:-1]):
                    message = re.sub(rf"(?<![\w-]){re.escape(form)}(?![\w-])", "***", message)
            vars(error)["message"] = without_passwords(message)
        raise


def _secret_words(words: Sequence[str]) -> list[str]:
    """The words that may be part of a password, which the shell splits if it has spaces."""
    for start, word in enumerate(words):
        rest = " ".join(words[start:])
        has_user = "://" in word and "@" in rest  # a password may follow it, after any separator
        if has_user or (re.search("[:=]", word) and holds_password(rest)):
            return [later for later in words[start:] if later and not later.startswith("-")]
    return []

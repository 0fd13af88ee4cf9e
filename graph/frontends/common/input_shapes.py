"""Fixing the shapes of a model's inputs, from the file and from `--input-shapes`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

from tilewright.errors import InputError
from tilewright.graph.sizes import Dim, Dims, Size, Symbol

OpenShape = tuple[int | str | None, ...]  # an axis of any size is None, or has a name
Sizes = tuple[int | range | None, ...]
Shapes = Mapping[str, Sequence[int | range | str | None]]  # text is a range, such as "1..8"
InputShapes = str | Shapes | Sequence[str | Shapes] | None  # a sequence is a repeated flag
StateTies = str | Sequence[str] | Mapping[str, str] | None  # as "IN=OUT", or by input

EXAMPLE = '--input-shapes "a:[1,3,224,224] b:[1,10]"'
_ENTRY = re.compile(r"[\s,]*(.+?)\s*:\s*\[([^\[\]]*)\][\s,]*", re.DOTALL)
_RANGE = re.compile(r"(\d+)\s*\.\.\s*(\d+)")


class MissingSizes(InputError):
    """Neither the file nor the user gives all the sizes of the input `name`."""

    name = ""

    @staticmethod
    def of(name: str, sizes: str) -> "MissingSizes":
        error = MissingSizes(
            f"The input {name!r} has axes of open size. "
            f'Fill them in: --input-shapes "{name}:{sizes}".'
        )
        error.name = name
        return error


def parse_shapes(given: str | Shapes | None) -> dict[str, Sizes]:
    if given is None or isinstance(given, Mapping):
        return {name: _shape(name, sizes) for name, sizes in (given or {}).items()}
    if not isinstance(given, str):
        raise InputError('Input shapes go by name. Write them as {"a": [1, 3, 224, 224]}.')
    shapes: dict[str, Sizes] = {}
    text = given.strip()
    while text:
        entry = _ENTRY.match(text)
        if entry is None:
            raise InputError(f"Cannot read {text!r} as input shapes. Write them as {EXAMPLE}.")
        name, sizes = entry.groups()
        if name in shapes:
            raise InputError(f"The input {name!r} is given two shapes. Keep one.")
        shapes[name] = _shape(name, _RANGE.sub(r"\1..\2", sizes).replace(",", " ").split())
        text = text[entry.end() :]
    return shapes


def parse_shape_sets(given: InputShapes) -> list[dict[str, Sizes]]:
    """The sets of shapes in a repeated flag. Naming an input again starts another set."""
    is_repeated = isinstance(given, list | tuple) and all(
        isinstance(x, str | Mapping) for x in given
    )
    sets: list[dict[str, Sizes]] = [{}]
    for shapes in map(parse_shapes, cast(Any, given if is_repeated else [given])):
        if shapes.keys() & sets[-1].keys():
            sets.append({})
        sets[-1] |= shapes
    return [shapes for at, shapes in enumerate(sets) if shapes not in sets[:at]]


def _shape(name: str, sizes: Sequence[object]) -> Sizes:
    def size(word: object) -> int | range | None:
        if str(word) in ("None", "-1", "?"):
            return None
        if isinstance(word, Integral | str) and str(word).isdecimal():
            return int(str(word))
        if isinstance(word, str) and (ends := _RANGE.fullmatch(word.strip())):
            word = range(int(ends[1]), int(ends[2]) + 1)
        if isinstance(word, range) and word.step == 1 and 0 <= word.start < word.stop:
            return word if word.start + 1 < word.stop else word.start
        shown = _text(word) if isinstance(word, range) else repr(word)
        raise InputError(
            f"The shape of {name!r} holds {shown}. "
            "Sizes are whole numbers, or ranges from a smaller to a larger one, as in "
            '--input-shapes "a:[1,3,224,224] b:[1..8,1..256]".'
        )

    is_list = isinstance(sizes, Iterable) and not isinstance(sizes, range)
    return tuple(map(size, sizes if is_list else [sizes]))


def _text(size: object) -> str:
    if isinstance(size, range):
        return f"{size.start}..{size.stop - 1}" if size.step == 1 else repr(size)
    return str(size) if isinstance(size, int | Size) else "?"


def show(shape: Sequence[object]) -> str:
    return f"[{','.join(map(_text, shape))}]"


def fix_shapes(
    declared: Mapping[str, OpenShape | None], given: Mapping[str, Sizes]
) -> tuple[dict[str, Dims], list[str]]:
    """The shape of every input, and notices about the batch axes that were set to 1.

    An axis that has a range is a symbol.
    """
    symbols: dict[str, Symbol] = {}

    def dim(name: str, at: int, size: int | range | None) -> Dim | None:
        if not isinstance(size, range):
            return size
        axis = [*(declared[name] or ())[at:], None][0]
        own = Symbol(f"{name}[{at}]", size.start, size.stop - 1)
        shared = replace(own, name=axis) if isinstance(axis, str) else own
        return Size.of(shared if symbols.setdefault(shared.name, shared) == shared else own)

    sized = {
        name: tuple(dim(name, at, size) for at, size in enumerate(shape))
        for name, shape in given.items()
        if name in declared
    }
    # Axes of one name have one size, so a size given for one input carries over to the others.
    named = {
        axis: size
        for name, shape in sized.items()
        for axis, size in zip(declared[name] or (), shape, strict=False)
        if isinstance(axis, str)
    }
    shapes: dict[str, Dims] = {}
    notices = []
    for name, in_file in declared.items():
        bound = tuple(named.get(n) if isinstance(n, str) else n for n in in_file or ())
        shape = sized.get(name, None if in_file is None else bound)
        if shape is None or None in shape[1:]:
            raise MissingSizes.of(name, "[...]" if shape is None else show(shape))
        if in_file is not None and len(shape) != len(in_file):
            raise InputError(
                f"The input {name!r} has the shape {show(in_file)}, so {show(shape)} has the "
                f"wrong number of axes. Give {len(in_file)} sizes."
            )
        if name not in sized and 0 in (in_file or ()):
            notices.append(_declared_empty(name, shape))
        shapes[name] = tuple(1 if size is None else size for size in shape)
        if None in shape:
            notices.append(
                f"The input {name!r} has an open batch axis; using {show(shapes[name])}. "
                "Choose another size with --input-shapes."
            )
    return shapes, notices


def _declared_empty(name: str, shape: Sequence[object]) -> str:
    """The notice for an input that the file declares with a size of 0.

    Some exporters write 0 for an open size. That is mostly the batch, so there it is refused.
    """
    doubt = (
        f"The input {name!r} is declared as {show(shape)}, and so has no elements. "
        "Some exporters write 0 for an open size"
    )
    if len(shape) > 1 and shape[0] == 0:
        raise InputError(f"{doubt}. Give its sizes with --input-shapes, also if it is to be empty.")
    return f"{doubt}; --input-shapes can set another."

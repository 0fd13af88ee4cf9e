"""Fixing the shapes of a model's inputs, from the file and from `--input-shapes`."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral

from tilewright.errors import InputError
from tilewright.graph.tensor import Shape

OpenShape = tuple[int | None, ...]  # None is an axis of any size
Shapes = Mapping[str, Sequence[int | None]]

EXAMPLE = '--input-shapes "a:[1,3,224,224] b:[1,10]"'
_ENTRY = re.compile(r"[\s,]*(.+?)\s*:\s*\[([^\[\]]*)\][\s,]*", re.DOTALL)


def parse_shapes(given: str | Shapes | None) -> dict[str, OpenShape]:
    if not isinstance(given, str):
        return {name: _shape(name, sizes) for name, sizes in (given or {}).items()}
    shapes: dict[str, OpenShape] = {}
    text = given.strip()
    while text:
        entry = _ENTRY.match(text)
        if entry is None:
            raise InputError(f"Cannot read {text!r} as input shapes. Write them as {EXAMPLE}.")
        name, sizes = entry.groups()
        if name in shapes:
            raise InputError(f"The input {name!r} is given two shapes. Keep one.")
        shapes[name] = _shape(name, sizes.replace(",", " ").split())
        text = text[entry.end() :]
    return shapes


def _shape(name: str, sizes: Sequence[object]) -> OpenShape:
    def size(word: object) -> int | None:
        if str(word) in ("None", "-1", "?"):
            return None
        whole = isinstance(word, Integral) or (isinstance(word, str) and word.isdecimal())
        if not whole or int(str(word)) < 1:
            raise InputError(
                f"The shape of {name!r} holds {word!r}. Sizes are whole numbers from 1 up, "
                f"as in {EXAMPLE}."
            )
        return int(str(word))

    return tuple(map(size, sizes))


def show(shape: OpenShape) -> str:
    return f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def fix_shapes(
    declared: Mapping[str, OpenShape | None], given: Mapping[str, OpenShape]
) -> tuple[dict[str, Shape], list[str]]:
    """The shape of every input, and notices about the batch axes that were set to 1."""
    shapes, notices = {}, []
    for name, in_file in declared.items():
        shape = given.get(name, in_file)
        if shape is None or None in shape[1:]:
            sizes = "[...]" if shape is None else show(shape)
            raise InputError(
                f"The input {name!r} has axes of open size. "
                f'Fill them in: --input-shapes "{name}:{sizes}".'
            )
        if in_file is not None and len(shape) != len(in_file):
            raise InputError(
                f"The input {name!r} has the shape {show(in_file)}, so {show(shape)} has the "
                f"wrong number of axes. Give {len(in_file)} sizes."
            )
        shapes[name] = tuple(size or 1 for size in shape)
        if None in shape:
            notices.append(
                f"The input {name!r} has an open batch axis; using {show(shapes[name])}. "
                "Choose another size with --input-shapes."
            )
    return shapes, notices

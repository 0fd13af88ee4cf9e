"""Fixing the shapes of a model's inputs, from the file and from `--input-shapes`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

from tilewright.errors import InputError
from tilewright.graph.tensor import Shape

OpenShape = tuple[int | str | None, ...]  # an axis of any size is None, or has a name
Sizes = tuple[int | None, ...]
Shapes = Mapping[str, Sequence[int | None]]

EXAMPLE = '--input-shapes "a:[1,3,224,224] b:[1,10]"'
_ENTRY = re.compile(r"[\s,]*(.+?)\s*:\s*\[([^\[\]]*)\][\s,]*", re.DOTALL)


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
        shapes[name] = _shape(name, sizes.replace(",", " ").split())
        text = text[entry.end() :]
    return shapes


def _shape(name: str, sizes: Sequence[object]) -> Sizes:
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

    return tuple(map(size, sizes if isinstance(sizes, Iterable) else [sizes]))


def show(shape: OpenShape) -> str:
    return f"[{','.join(str(size) if isinstance(size, int) else '?' for size in shape)}]"


def fix_shapes(
    declared: Mapping[str, OpenShape | None], given: Mapping[str, OpenShape]
) -> tuple[dict[str, Shape], list[str]]:
    """The shape of every input, and notices about the batch axes that were set to 1."""
    # Axes of one name have one size, so a size given for one input carries over to the others.
    named = {
        axis: size
        for name, shape in given.items()
        for axis, size in zip(declared.get(name) or (), shape, strict=False)
        if isinstance(axis, str)
    }
    shapes, notices = {}, []
    for name, in_file in declared.items():
        bound = in_file and tuple(named.get(n) if isinstance(n, str) else n for n in in_file)
        shape = given.get(name, bound)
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
        shapes[name] = tuple(size if isinstance(size, int) else 1 for size in shape)
        if None in shape:
            notices.append(
                f"The input {name!r} has an open batch axis; using {show(shapes[name])}. "
                "Choose another size with --input-shapes."
            )
    return shapes, notices

"""Loads a model file as a graph with fixed shapes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import InputError, suggestion
from tilewright.graph.builder import TooLarge
from tilewright.graph.frontends.batch.change import BatchRefused, graph_for
from tilewright.graph.frontends.common.input_shapes import (
    OpenShape,
    Shapes,
    fix_shapes,
    parse_shapes,
    show,
)
from tilewright.graph.frontends.formats import ModelFile, read_model
from tilewright.graph.model import Graph
from tilewright.graph.signature import Signature
from tilewright.graph.tensor import Shape, ShapeError


@dataclass(frozen=True)
class LoadedModel:
    """An imported graph, with its file's name and hash, and any notices for the user.

    A library that takes several sizes holds several of these, which are its variants.
    """

    name: str
    content_hash: str
    graph: Graph
    notices: tuple[str, ...] = ()
    signature: Signature | None = None  # None if the library takes one size, and has no state
    shares_weights: bool = False  # with other variants, so that all must pack them alike


def load_model(path: Path, input_shapes: str | Shapes | None = None) -> LoadedModel:
    return load_models([path], input_shapes)[0]


def load_models(paths: Sequence[Path], input_shapes: str | Shapes | None) -> list[LoadedModel]:
    """Loads several models. Each takes those of `input_shapes` that name its inputs."""
    given, files = parse_shapes(input_shapes), [read_model(path) for path in paths]
    names = [name for file in files for name in file.input_shapes]
    for name in given:
        if name not in names:
            raise InputError(
                f"There is no input {name!r}.{suggestion(name, names)} "
                f"The inputs are: {', '.join(map(repr, names)) or 'none'}."
            )
    return [_imported(file, given) for file in files]


def _imported(file: ModelFile, given: Mapping[str, OpenShape]) -> LoadedModel:
    path = file.path
    shapes, notices = fix_shapes(file.input_shapes, given)
    try:
        graph = graph_for(file, shapes)
    except TooLarge as error:
        raise InputError(
            f"{path}: {error}. Use a smaller batch or input size, or split the model."
        ) from None
    except BatchRefused as error:
        raise InputError(
            f"{path}: {error}. Keep the file's size, or export the model again with the size "
            "that you need or with that axis open."
        ) from None
    except ShapeError as error:
        raise InputError(f"{path}: {error}. {_remedy(file, shapes, bool(given))}") from None
    return LoadedModel(path.name, file.content_hash, graph, tuple(notices))


def _remedy(file: ModelFile, shapes: Mapping[str, Shape], overridden: bool) -> str:
    for other in _other_axis_orders(shapes):
        try:
            graph_for(file, other)
        except (ShapeError, InputError):
            continue
        flag = " ".join(f"{name}:{show(shape)}" for name, shape in other.items())
        return f'The other axis order fits: try --input-shapes "{flag}".'
    if not overridden:
        return "Export the model again, or set its input sizes with --input-shapes."
    declared = [f"{name}:{show(shape)}" for name, shape in file.input_shapes.items() if shape]
    return f"Check --input-shapes; the file declares {' '.join(declared) or 'no shapes'}."


def _other_axis_orders(shapes: Mapping[str, Shape]) -> Iterator[dict[str, Shape]]:
    """The shapes with the channels moved to the front or the back: in one input, then in all."""
    images = {name: shape for name, shape in shapes.items() if len(shape) > 2}
    first = {name: (s[0], s[-1], *s[1:-1]) for name, s in images.items()}
    last = {name: (s[0], *s[2:], s[1]) for name, s in images.items()}
    for moved in (first, last):
        yield from ({**shapes, name: shape} for name, shape in moved.items())
        if len(moved) > 1:
            yield {**shapes, **moved}

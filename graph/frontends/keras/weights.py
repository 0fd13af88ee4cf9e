"""Finds each layer's weights. Neither format ties them to the layer's name."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice, takewhile

from tilewright.errors import InputError
from tilewright.graph.frontends.keras.catalogue import LAYERS
from tilewright.graph.frontends.keras.config import MODEL, KerasLayer
from tilewright.graph.frontends.keras.file import KerasFile
from tilewright.graph.tensor import Array

Found = Iterator[
    tuple[KerasLayer, Sequence[str]]
]  # layers that wrap no other, with their arrays' paths

LISTS = ("layers", "_layers", "_layer_checkpoint_dependencies", "_operations")  # by Keras's version
WRAPPED = {1: ["layer"], 2: ["forward_layer", "backward_layer"]}


def weights_of(file: KerasFile) -> Mapping[KerasLayer, list[Array]]:
    model = file.model.uncut or file.model
    if (listed := file.listed) is None:
        found = dict(_by_place(model, "", file.arrays))
    else:
        outermost = ((layer, listed.get(layer.name, [])) for layer in model.inner)
        found = {own: paths for pair in outermost for own, paths in _shared_out(*pair)}
    for layer, paths in found.items():
        # A layer that two models share is saved with the first.
        if listed is None and not paths:
            twins = {tuple(own) for x, own in found.items() if own and x.name == layer.name}
            found[layer] = paths = twins.pop() if len(twins) == 1 else ()
        # Dropout and its like may keep the state of their random numbers.
        if len(paths) != (wanted := sum(_counts(layer))) and wanted:
            raise InputError(
                f"{file.path} has {len(paths)} of the {wanted} weights of the layer "
                f"{layer.name!r}. Save it again. In Keras 2, nested models must share no layer."
            )
    return {layer: [file.arrays[path] for path in paths] for layer, paths in found.items()}


def _counts(layer: KerasLayer) -> tuple[int, int]:
    """How many of its weights are trainable now, and how many are not."""
    if layer.inner:
        trained, fixed = map(sum, zip(*map(_counts, layer.inner), strict=True))
    elif kind := LAYERS.get(layer.kind):
        trained, fixed = kind.trained(layer.settings), kind.fixed(layer.settings)
    else:  # no output needs it
        trained = fixed = 0
    return (trained, fixed) if layer.settings.get("trainable", True) else (0, trained + fixed)


def _shared_out(layer: KerasLayer, paths: Sequence[str]) -> Found:
    """Divides a layer's weight paths among the layers inside it.

    An `.h5` has one list for all the layers within a nested model.
    """
    if not layer.inner:
        yield layer, paths
        return
    if len(layer.inner) == 1:
        yield from _shared_out(layer.inner[0], paths)
        return
    for inner, own in zip(
        layer.inner, _by_name(layer, paths) or _in_turn(layer, paths), strict=True
    ):
        yield from _shared_out(inner, own)


def _by_name(layer: KerasLayer, paths: Sequence[str]) -> list[list[str]] | None:
    """Divides paths among the inner layers by the names in them. None if that does not fit.

    Most paths name their layer, and this works in whatever order the file's Keras wrote them.
    """
    descendant_names = [{member.name for member in inner.descendants()} for inner in layer.inner]
    shares = [
        [p for p in paths if names.intersection(p.split("/")[2:-1])] for names in descendant_names
    ]
    wanted = [sum(_counts(inner)) for inner in layer.inner]
    # A layer that should have no weights gets its share too, so that it is refused for them.
    fits = all(count in (0, len(own)) for own, count in zip(shares, wanted, strict=True))
    return shares if fits and sorted(p for own in shares for p in own) == sorted(paths) else None


def _in_turn(layer: KerasLayer, paths: Sequence[str]) -> list[list[str]]:
    """Divides paths among the inner layers by position, with all trainable weights first."""
    counts, rest = list(map(_counts, layer.inner)), iter(paths)
    if sum(map(sum, counts)) != len(paths):
        return [[] for _ in counts]
    firsts = [list(islice(rest, trained)) for trained, _ in counts]
    return [own + list(islice(rest, fixed)) for own, (_, fixed) in zip(firsts, counts, strict=True)]


def _by_place(layer: KerasLayer, place: str, arrays: Mapping[str, Array]) -> Found:
    """Finds the weight paths of each layer in a `.keras` file.

    Such a file numbers the layers of each class, in the model's order.
    """
    if layer.kind == MODEL:
        seen: Counter[str] = Counter()
        lists = [name for name in LISTS if any(p.startswith(f"{place}{name}/") for p in arrays)]
        for inner in layer.inner:
            name = _snake_case(str(inner.entry.get("class_name", inner.kind)))
            numbered = f"{name}_{seen[name]}" if seen[name] else name
            seen[name] += 1
            yield from _by_place(inner, f"{place}{[*lists, ''][0]}/{numbered}/", arrays)
    elif layer.inner:
        for inner, name in zip(layer.inner, WRAPPED[len(layer.inner)], strict=True):
            yield from _by_place(inner, f"{place}{name}/", arrays)
    elif layer.kind in LAYERS:
        folders = [
            f"{place}{hidden}{part}vars"
            for part in LAYERS[layer.kind].parts
            for hidden in ("", "_")
        ]
        yield layer, [path for folder in folders for path in _numbered(folder, arrays)]


def _numbered(folder: str, arrays: Mapping[str, Array]) -> Iterator[str]:
    return takewhile(arrays.__contains__, (f"{folder}/{number}" for number in count()))


def _snake_case(name: str) -> str:
    """Keras's snake case of a class name: Conv2DTranspose is conv2d_transpose, PReLU p_re_lu."""
    return re.sub("(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()

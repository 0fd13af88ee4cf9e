"""Tells the user of weights that a library stores in more bits than the model's file does."""

from collections import defaultdict
from collections.abc import Mapping

from tilewright.compiler.choose import ChosenKernel
from tilewright.compiler.workload import Workload
from tilewright.graph.model import Node
from tilewright.graph.ops.basic import Constant, Gather
from tilewright.graph.ops.layers import Convolution, Layer
from tilewright.graph.ops.rounded import Rounded
from tilewright.graph.rewrites.fusion import DECODER
from tilewright.graph.task import Task
from tilewright.graph.tensor import Array
from tilewright.notices import notices
from tilewright.search_space.cpu.int8 import PackedInt8

LEAST_REPORTED = 16_384  # weights of one layer
MOST_NAMED = 3  # layers for each reason


def report_widened_weights(workload: Workload, choices: Mapping[Task, ChosenKernel]) -> None:
    """Gives one notice with the layers and the reasons, if the target can decode weights at all."""
    if not workload.backend.decodes_weights:
        return
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for node in workload.graph.nodes:
        if reason := _reason(node, choices.get(node.task)):
            layers[reason][repr(node.name)] = None
    if layers:
        lines = [f"  - {_listed(list(names))}: {reason}." for reason, names in layers.items()]
        head = "Some compressed weights take more room in the library than in the file:"
        notices.warning("\n".join([head, *lines]))


def _listed(names: list[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + f" and {more} more" * (more > 0)


def _reason(node: Node, choice: ChosenKernel | None) -> str | None:
    """Why a node's weights are wider than in the file, if they are many and that is so."""
    if not (isinstance(node.op, Layer | Gather) or node.op == DECODER):
        return None
    candidates = node.inputs[:2] if isinstance(node.op, Layer) else node.inputs[:1]
    large = [x.op for x in candidates if isinstance(x.op, Constant) and x.size >= LEAST_REPORTED]
    if not large or isinstance(node.op, Rounded):  # an error budget reports its own formats
        return None
    weights = large[-1]
    if node.op == DECODER:
        has_blocks = node.inputs[2].size == node.size
        is_wider = has_blocks or _fit_in_4_bits(weights.value)
        return "-O 0 unpacks 4-bit values and blocks of scales" if is_wider else None
    if isinstance(node.op, Layer) and node.task.is_integer:
        return _integer_reason(weights.value, choice)
    if weights.value.dtype != "float32":
        return None
    if weights.widened:
        return "float32, since the model does more to them than to decode, move and scale them"
    if not weights.encoded:
        return None
    if isinstance(node.op, Gather) and node.op.axis > 0:
        return "float32, since only a table's first axis can be gathered while it is compressed"
    if isinstance(node.op, Convolution) and weights is not node.inputs[1].op:
        return "float32, since they are a convolution's image"
    if isinstance(node.op, Layer) and weights is not node.inputs[1].op:
        return "float32, since -O 0 keeps only a product's right operand compressed"
    return "float32, since their blocks of scales are too small, or lie across the layer's outputs"


def _integer_reason(weights: Array, choice: ChosenKernel | None) -> str | None:
    template = choice.built.schedule.template if choice else None
    if weights.dtype == "int16":
        return "16 bits, since they do not fit in 8 once their zero point is subtracted"
    if isinstance(template, PackedInt8) and template.weight_bits == 16:
        return "16 bits, since this CPU has no dot products of bytes"
    if _fit_in_4_bits(weights):
        return "8 bits, since integer layers cannot multiply 4-bit values"
    return None


def _fit_in_4_bits(integers: Array) -> bool:
    return int(integers.max()) - int(integers.min()) < 2**4

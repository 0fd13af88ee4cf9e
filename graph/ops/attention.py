"""Attention as one operator: the softmax of the scores of queries and keys, times the values."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from tilewright.graph.ops.elementwise import Elementwise
from tilewright.graph.ops.layers import Dense, Layer
from tilewright.graph.ops.rounded import Products, Rounded
from tilewright.graph.ops.steps import ElementwiseSteps, Step, evaluate_steps
from tilewright.graph.tensor import Array, Op, TensorType, ceil_div, require

# With fewer queries, copying the keys and values into panels takes longer than using them.
FEWEST_PACKED_QUERIES = 8
LONGEST_VALUE_GROUP = 256  # keys that share a scale, which a kernel also takes in one block
# With a run-time count of keys, a kernel multiplies by whole groups, so these are shorter.
COUNTED_VALUE_GROUP = 64
WIDEST_VECTOR = 16  # lanes, which such a group is a multiple of
REFERENCE_SCORES = 1 << 22  # that the reference holds at a time
HIDDEN = -1e4  # a bias that leaves a key no weight


@dataclass(frozen=True)
class Attention(Op):
    """Attention on queries [batch, m, size], keys [batch, size, n] and values [batch, n, width].

    `steps` turn the products of queries and keys into scores: they scale, add a bias or mask. Their
    values are the products, and then the further operands, which are all [batch, m, n]. Each step
    takes the one before it, and never falls as that rises, or never rises.

    A row of the softmax is NaN if all its scores are -inf, or if one is NaN or +inf. Exporters
    replace weights by zeros in two ways, and both are kept. Narrow products make NaN of an infinite
    operand, so with them only a row of -inf becomes zero: zeros would hide that NaN.

    With a `key_capacity`, n is that capacity, and one more operand after all others holds the
    number of true keys. The result is the attention over those alone, and zero if there are none.
    """

    steps: ElementwiseSteps = ()
    scale: float = 1.0  # of the queries, before their products
    zeroes_nan: bool = False  # whether weights that are NaN become zero
    has_row_mask: bool = False  # whether a last operand [batch, m, 1] marks rows that become zero
    products: Products | None = None  # of queries and keys, under an error budget
    key_capacity: int = 0  # or 0, if the keys are not padded

    @property
    def number_format(self) -> str:
        return str(self.products or "")

    @property
    def value_products(self) -> Products | None:
        """The products of weights and values. Weights span too wide a range for less than int16."""
        longest = LONGEST_VALUE_GROUP
        if self.key_capacity:
            whole_vectors = ceil_div(self.key_capacity, WIDEST_VECTOR) * WIDEST_VECTOR
            longest = min(COUNTED_VALUE_GROUP, whole_vectors)
        return self.products and Products("int16", min(self.products.group, longest))

    @property
    def typical_key_count(self) -> int:
        """The count of padded keys that kernels are checked and timed on. It is odd."""
        return self.key_capacity * 3 // 4 | 1

    def infer(self, *operands: TensorType) -> TensorType:
        queries, keys, values = operands[:3]
        require(queries.rank == 3, "its operands are not batches of matrices")
        return Dense().infer(Dense().infer(queries, keys), values)

    def multiplies(self, *operands: TensorType) -> int:
        queries, _, values = operands[:3]
        batch, keys, width = values.shape
        return batch * queries.shape[1] * keys * (queries.shape[2] + width)

    def attributes(self) -> dict[str, object]:
        return {
            "steps": [step.describe() for step in self.steps],
            "scale": self.scale,
            "zeroes_nan": self.zeroes_nan,
            "has_row_mask": self.has_row_mask,
            "products": self.products and asdict(self.products),
            "key_capacity": self.key_capacity,
        }

    @classmethod
    def from_attributes(cls, fields: Mapping[str, Any], operands: Sequence[TensorType]) -> Self:
        steps = (
            Step(Elementwise(function, "float32"), tuple(map(int, arguments)))
            for function, *arguments in fields.get("steps", ())
        )
        return cls(
            tuple(steps),
            float(fields["scale"]),
            bool(fields.get("zeroes_nan")),
            bool(fields.get("has_row_mask")),
            Products(**fields["products"]) if "products" in fields else None,
            int(fields.get("key_capacity", 0)),
        )

    def test_input(self, position: int, sample: Array) -> Array:
        """Operands under which several keys matter in each row, and a bias hides a part of them."""
        # The products are value 0 of the steps, and the further operands follow.
        readers = [step.op.function for step in self.steps if position - 2 in step.arguments]
        count = self.typical_key_count if self.key_capacity else None
        if position == 0:
            return np.asarray(sample * 2 / np.sqrt(sample.shape[-1]))
        if position < 3:
            if count:  # the padding of keys and values must not matter
                np.moveaxis(sample, 3 - position, 0)[count:] = np.nan
            return sample
        if sample.ndim == 1:
            return np.full_like(sample, count)
        if not readers:  # the row mask
            return sample & np.roll(sample, 1, axis=1)
        if readers[0] in ("mul", "div"):
            return np.asarray(1 + np.abs(sample) / 4)
        if readers[0] == "add":
            rows, keys = sample.shape[1], count or sample.shape[2]
            sample[:, -rows // 4 :, keys // 2 : keys - 1] = HIDDEN
        return sample

    def evaluate(self, *operands: Array) -> Array:
        queries, keys, values, *others = operands
        result = np.zeros((*queries.shape[:2], values.shape[2]), np.float32)
        if self.key_capacity:
            if not (count := others.pop().item()):
                return result
            keys, values = keys[..., :count], values[:, :count]
            others = [x[..., :count] for x in others]
        rows = max(1, REFERENCE_SCORES // keys.shape[2])
        for at in range(len(queries)):
            for own in (slice(first, first + rows) for first in range(0, queries.shape[1], rows)):
                with np.errstate(all="ignore"):
                    parts = (queries[at, own], keys[at], values[at], *(x[at, own] for x in others))
                    result[at, own] = self._rows(*parts)
        return result

    def _rows(self, queries: Array, keys: Array, values: Array, *others: Array) -> Array:
        products = _product(self.products).evaluate(queries * np.float32(self.scale), keys)
        scores = evaluate_steps(self.steps, [products, *others]) if self.steps else products
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights = powers / powers.sum(axis=1, keepdims=True, dtype=np.float64).astype(np.float32)
        if self.zeroes_nan:
            is_masked = scores.max(axis=1, keepdims=True) == -np.inf
            weights = np.where(is_masked if self.products else np.isnan(weights), 0, weights)
        if self.has_row_mask:
            weights = np.where(others[-1], 0, weights)
        if self.key_capacity and self.value_products:  # the groups do not depend on the count
            missing = (0, -len(values) % self.value_products.group)
            weights, values = np.pad(weights, ((0, 0), missing)), np.pad(values, (missing, (0, 0)))
        return _product(self.value_products).evaluate(weights, values)


def _product(products: Products | None) -> Layer:
    return Rounded(Dense(), products) if products else Dense()

"""Measures the error that a mix of formats causes in a library's results on samples."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from tilewright.codegen.targets.target import Target
from tilewright.compiler.dispatch import Dispatch, SizedCall
from tilewright.compiler.precision.launcher import Launcher
from tilewright.compiler.precision.options import Mix
from tilewright.compiler.precision.shared_options import SharedOptions
from tilewright.compiler.precision.variant_runner import KernelOf, VariantRunner
from tilewright.compiler.samples import sized_calls
from tilewright.errors import InputError
from tilewright.graph.compare import relative_error
from tilewright.runtime.random_inputs import Tensors
from tilewright.runtime.samples import Sample, failed_sample


class MixRunner:
    """Measures how far a mix of formats moves a model's results from those in float32.

    Each call of a sample runs in the variant that the library would give it to, on the state that
    the calls before have left in the same formats. Mixes are those of the last variant.
    """

    def __init__(
        self, options: SharedOptions, kernels_of: Sequence[KernelOf], launcher: Launcher
    ) -> None:
        self._variants = options.variants
        self._runners = [
            VariantRunner(own.workload, own.options, kernel_of, launcher)
            for own, kernel_of in zip(self._variants, kernels_of, strict=True)
        ]
        self.dispatch = Dispatch.of([own.workload.model for own in self._variants])
        signature = self.dispatch.signatures[-1]
        self._outputs = [name for name in signature.outputs if name not in signature.state.values()]
        self._has_state = bool(signature.state)
        self._calls: dict[Sample, list[SizedCall]] = {}
        self._fault = 0  # of the last run that failed
        self._expected: dict[Sample, list[Tensors]] = {}

    @property
    def watches_inner_values(self) -> bool:
        return self._has_state or any(runner.watches_inner_values for runner in self._runners)

    def error(self, mix: Mix, sample: Sample, outputs_only: bool = False) -> float:
        """The error of a mix on a sample: the worst of its calls.

        A value such as a class index shows no error until it flips, and state shows none until a
        later call. So unless `outputs_only`, the state and the floats that such a value is computed
        from count as outputs too.
        """
        expected = self.expected(sample)
        if outputs_only:
            expected = [{name: own[name] for name in self._outputs} for own in expected]
        if (results := self._run(mix, sample)) is None:
            return np.inf
        return max(map(relative_error, results, expected))

    def expected(self, sample: Sample) -> list[Tensors]:
        """The results in float32. Raises InputError for a sample on which they judge nothing."""
        if sample not in self._expected:
            if (results := self._run({}, sample)) is None:
                raise failed_sample(sample, self._fault)
            for name in self._outputs:
                if any(own[name].size and np.isnan(own[name]).all() for own in results):
                    raise InputError(
                        f"On the sample {sample}, the output {name!r} is NaN throughout, even "
                        "in float32. Mend that sample or remove it."
                    )
            self._expected[sample] = results
        return self._expected[sample]

    def can_judge(self, sample: Sample) -> bool:
        """Whether a sample's results in float32 are fit to judge a mix by."""
        try:
            return bool(self.expected(sample))
        except InputError:
            return False

    def local_errors(self, sample: Sample) -> dict[int, dict[str, float]]:
        """The error of each format in its own kernel's result, in the first call of a sample."""
        at = self._feed_first(sample)
        sources = self._variants[at].sources
        found = {sources[own]: errors for own, errors in self._runners[at].local_errors().items()}
        return {
            position: {name: found.get(position, {}).get(name, 0.0) for name in formats}
            for position, formats in self._variants[-1].options.items()
        }

    def errors_of_each(self, mixes: Sequence[Mix], sample: Sample) -> list[float]:
        """The error of each of some small mixes, in the first call of a sample."""
        expected, at = self.expected(sample)[0], self._feed_first(sample)
        carried = list(map(self._variants[at].carried, mixes))
        errors = [0.0] * len(mixes)
        for index, results in self._runners[at].run_each(carried):
            errors[index] = np.inf if results is None else relative_error(results, expected)
        return errors

    def _sized(self, sample: Sample) -> list[SizedCall]:
        if sample not in self._calls:
            self._calls[sample] = sized_calls(self.dispatch, sample.calls)
        return self._calls[sample]

    def _feed_first(self, sample: Sample) -> int:
        """Feeds the first call of a sample to its variant, and returns that variant's position."""
        call = self._sized(sample)[0]
        self._runners[call.variant].feed(call, sample.calls[0])
        return call.variant

    def _run(self, mix: Mix, sample: Sample) -> list[Tensors] | None:
        """The results of each call of a sample, or None if one fails."""
        found: list[Tensors] = []
        state: Tensors = {}
        for call, inputs in zip(self._sized(sample), sample.calls, strict=True):
            runner = self._runners[call.variant]
            runner.feed(call, inputs | state)
            if (results := runner.run(self._variants[call.variant].carried(mix))) is None:
                self._fault = runner.fault
                return None
            state = {name: results[source] for name, source in call.signature.state.items()}
            # To keep every call's state would take much memory, and the next call shows its error.
            if 0 < len(found) < len(sample.calls) - 1:
                results = {
                    k: y for k, y in results.items() if k not in call.signature.state.values()
                }
            found.append(results)
        return found


@contextmanager
def open_runner(
    options: SharedOptions, target: Target, kernels_of: Sequence[KernelOf]
) -> Iterator[MixRunner]:
    with ExitStack() as stack:
        yield MixRunner(options, kernels_of, Launcher(target, stack))

"""Runs LiteRT's reference kernels in a child process, since on some values they call `abort`."""

import pickle
import subprocess
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path

from tilewright.comparison.engines import LiteRt, OpenSizes, Run
from tilewright.graph.tensor import Array


def prepare_reference_kernels(
    model: Path, shapes: Sequence[OpenSizes], keeps_lstm_state: bool = False
) -> Run:
    """A function that runs a TFLite model. The child ends when the function is dropped."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )

    def ask(request: object) -> list[Array]:
        assert child.stdin and child.stdout
        try:
            pickle.dump(request, child.stdin)
            child.stdin.flush()
            reply: list[Array] | str = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(f"the process ended with status {child.wait()}") from None
        if isinstance(reply, str):
            raise RuntimeError(reply)
        return reply

    weakref.finalize(ask, _end, child)
    ask((model, shapes, keeps_lstm_state))
    return ask


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    child.communicate()


def _serve() -> None:
    """Loads a model, and replies to each list of inputs with its outputs or an error's text."""

    def reply(message: object) -> None:
        pickle.dump(message, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    try:
        model, *settings = pickle.load(sys.stdin.buffer)
        run = LiteRt(model, threads=1, reference_kernels=True).prepare(*settings)
        reply([])
        while True:
            reply(run(pickle.load(sys.stdin.buffer)))
    except Exception as error:
        reply(str(error))


if __name__ == "__main__":
    _serve()

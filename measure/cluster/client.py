"""The connection to a Dask scheduler."""

import asyncio
import logging
import pickle
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError, TilewrightError

SECURE = ("tls:", "wss:")
CONNECT_SECONDS = 4
FETCH_SECONDS = 5
SILENCE_SECONDS = 60  # of the scheduler, after which it counts as gone
LARGE_GRAPH = "distributed.admin.large-graph-warning-threshold"


class Lost(Exception):
    """The worker left before its answer had arrived."""


@dataclass(frozen=True)
class _Call:
    """A function call that is made when it is unpickled.

    Dask sees only bytes, so its scheduler does not need Tilewright installed.
    """

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Pending:
    """A call on one worker. Dask never runs it on another."""

    def __init__(self, future: Any) -> None:
        self._future, self.done = future, threading.Event()
        done = self.done
        future.add_done_callback(lambda _: done.set())

    def result(self) -> Any:
        """The call's result, to be asked for once `done` is set.

        Raises TimeoutError if the answer is still on its way, and Lost if the worker has left.
        """
        from distributed import KilledWorker

        try:
            return self._future.result(FETCH_SECONDS)
        except (CancelledError, KilledWorker):
            raise Lost from None

    def abandon(self) -> None:
        self._future.release()


class DaskClient:
    """A connection to a Dask scheduler that sends calls to chosen workers.

    TLS is configured in Dask's own settings, and used for a tls:// address.
    """

    def __init__(self, address: str) -> None:
        try:
            import dask.config
            from distributed import Client
        except ImportError:
            raise InputError(
                "A cluster needs Dask, which is not installed. "
                "Run `pip install '.[cluster]'` in Tilewright's folder."
            ) from None
        self.address = address
        with ExitStack() as stack, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="distributed")  # of other versions of NumPy
            # Whole libraries are sent through Dask, so large messages are expected. Its logging
            # is silenced, since errors are reported here in one line.
            stack.enter_context(dask.config.set({LARGE_GRAPH: "1TB"}))
            for logger in map(logging.getLogger, ("distributed", "distributed.client")):
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL + 1)
            try:
                _check_address(address)
                with ThreadPoolExecutor(1) as thread:  # this one may have a notebook's event loop
                    thread.submit(asyncio.run, _greet(address)).result()
                self._client: Any = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
            except Exception as error:
                raise _unreachable(address, error) from None
            self._settings = stack.pop_all()

    def check(self) -> None:
        if self._client.status != "running":
            raise self._gone()

    def workers(self) -> set[str]:
        try:
            return set(self._client.nthreads(callback_timeout=SILENCE_SECONDS))
        except Exception:  # Dask raises many types for a lost scheduler
            raise self._gone() from None

    def call(self, worker: str, function: Callable[..., object], *arguments: object) -> Pending:
        message = pickle.dumps(_Call(function, arguments))
        try:
            return Pending(self._client.submit(pickle.loads, message, workers=[worker], pure=False))
        except Exception:
            raise self._gone() from None

    def close(self) -> None:
        with self._settings, suppress(Exception):  # it may be gone already
            self._client.close(timeout=CONNECT_SECONDS)

    def _gone(self) -> TilewrightError:
        return TilewrightError(
            f"Lost the Dask scheduler at {self.address}. Start it again; the same command resumes."
        )


def _check_address(address: str) -> None:
    from distributed.comm.addressing import parse_address, parse_host_port

    with suppress(ValueError):
        scheme, place = parse_address(address)
        if scheme in ("tcp", "tls", "ws", "wss") and parse_host_port(place)[0]:
            return
    raise InputError(
        f"Cannot use {address!r} as a cluster. Give the address that `dask scheduler` prints, "
        "such as tcp://10.0.0.5:8786 or tls://10.0.0.5:8786."
    )


async def _greet(address: str) -> None:
    """Checks that a Dask scheduler answers at the address, before a client is started.

    A client that fails to start takes long to give up, and then prints a traceback.
    """
    from distributed import Security
    from distributed.core import rpc

    settings = Security().get_connection_args("client")
    if address.startswith(SECURE) and not settings["ssl_context"]:
        raise InputError(
            f"{address} needs TLS, and Dask's settings have no certificate. Set "
            "distributed.comm.tls.ca-file, .client.cert and .client.key."
        )
    async with rpc(address, connection_args=settings, timeout=CONNECT_SECONDS) as other:
        kind = (await asyncio.wait_for(other.identity(), 2 * CONNECT_SECONDS)).get("type")
    if kind != "Scheduler":
        raise InputError(f"{address} is a Dask {kind}. Give the address of its scheduler.")


def _unreachable(address: str, error: Exception) -> TilewrightError:
    if isinstance(error, InputError):
        return error
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    text = str(cause).partition("\n")[0].rstrip(".") or "it did not answer"
    remedy = "Check the address, and that `dask scheduler` runs there."
    if address.startswith(SECURE):
        remedy += " Check too the certificates in Dask's settings under distributed.comm.tls."
    elif not isinstance(cause, ConnectionRefusedError):
        remedy += " If it uses TLS, start the address with tls://."
    return TilewrightError(f"Cannot reach the Dask scheduler at {address}: {text}. {remedy}")

"""Prints what the driver says of its devices, as JSON. It is a script that needs only ctypes."""

import ctypes
import json
from typing import Any

NO_DEVICE, STUB_LIBRARY = 100, 34  # of CUresult
# Of CUdevice_attribute: the major and the minor capability, the multiprocessors, the threads and
# the shared memory of each, and the L2 cache.
ATTRIBUTES = (75, 76, 16, 39, 81, 38)


class _Refused(Exception):
    """A driver call failed. The arguments are the function's name and its result code."""


def _devices(driver: ctypes.CDLL) -> list[list[object]]:
    def call(name: str, *arguments: object) -> None:
        if status := getattr(driver, name)(*arguments):
            raise _Refused(name, status)

    def number(name: str, *arguments: object) -> int:
        result = ctypes.c_int()
        call(name, ctypes.byref(result), *arguments)
        return result.value

    call("cuInit", 0)
    found: list[list[object]] = []
    for ordinal in range(number("cuDeviceGetCount")):
        device, name = number("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        major, minor, *rest = (number("cuDeviceGetAttribute", a, device) for a in ATTRIBUTES)
        found.append([name.value.decode(errors="replace"), 10 * major + minor, *rest])
    return found


def report() -> dict[str, Any]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        return {"devices": _devices(driver)}
    except (OSError, AttributeError) as error:
        return {"no_driver": str(error)}
    except _Refused as refusal:
        (name, status), text = refusal.args, ctypes.c_char_p()
        if status == STUB_LIBRARY:
            return {"no_driver": "libcuda.so.1 is only the toolkit's stub"}
        driver.cuGetErrorString(status, ctypes.byref(text))
        problem = f"{name} failed: {(text.value or b'unknown error').decode()}"
        return {"devices": []} if status == NO_DEVICE else {"problem": problem}


if __name__ == "__main__":
    print(json.dumps(report()))

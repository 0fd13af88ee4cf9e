"""The LLVM spelling of each type and pure operation of the kernel IR."""

import struct
from functools import cache

import numpy as np

from tilewright.codegen.ir import Type, Value
from tilewright.graph.tensor import FLOAT8S, FLOATS, HALVES, NARROW_FLOATS

_SCALARS = {"float32": "float", "float64": "double", "bool": "i1", "intc": "i32"}
_SCALARS |= dict.fromkeys(HALVES, "i16") | dict.fromkeys(FLOAT8S, "i8")  # as raw bits
_SCALARS |= {"half": "half", "bfloat": "bfloat"}  # the halves where the processor itself reads them
_SCALARS |= {f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

# For floats, signed integers and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "quotient": ("", "udiv", "udiv"),
    "remainder": ("", "urem", "urem"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "unequal": ("fcmp une", "icmp ne", "icmp ne"),
    "below": ("", "icmp ult", "icmp ult"),
}
_INTRINSICS = {"fma": "fmuladd", "sqrt": "sqrt", "abs": "fabs", "round": "roundeven"}
_INTRINSICS |= {"floor": "floor", "ceil": "ceil"}
CALLS = ("call", *_INTRINSICS)


@cache
def llvm_type(type_: Type) -> str:
    if type_.pointer:
        return "ptr"
    scalar = _SCALARS[type_.dtype]
    return scalar if type_.lanes == 1 else f"<{type_.lanes} x {scalar}>"


@cache
def in_memory(type_: Type) -> Type:
    """The type that a value has in memory. A boolean takes a byte, as in NumPy."""
    return Type("uint8" if type_.dtype == "bool" else type_.dtype, type_.lanes)


def literal(number: float, type_: Type) -> str:
    if type_.lanes > 1:
        scalar = Type(type_.dtype)
        return f"splat ({llvm_type(scalar)} {literal(number, scalar)})"
    if type_.dtype in FLOATS:  # LLVM takes a float as the bits of the equal double
        return "0x" + struct.pack(">d", float(np.array(number, type_.dtype))).hex()
    if type_.dtype in NARROW_FLOATS:
        return str(int.from_bytes(np.array(number, type_.dtype).tobytes(), "little"))
    if type_.dtype == "intc":  # its arithmetic wraps
        return str((int(number) + 2**31) % 2**32 - 2**31)
    return str(int(number))


def callee(value: Value) -> str:
    """The result type and name of the function behind a value."""
    if value.op == "call":
        return f"{llvm_type(value.type)} @{value.detail}"
    scalar = "f64" if value.dtype == "float64" else "f32"
    suffix = scalar if value.lanes == 1 else f"v{value.lanes}{scalar}"
    return f"{llvm_type(value.type)} @llvm.{_INTRINSICS[value.op]}.{suffix}"


def instruction(value: Value, names: list[str]) -> str:
    """The one instruction that computes a value from its named arguments."""
    typed = [f"{llvm_type(arg.type)} {name}" for arg, name in zip(value.args, names, strict=True)]
    source = value.args[0].type
    if value.op == "add" and source.pointer:
        return f"getelementptr {llvm_type(in_memory(source))}, {', '.join(typed)}"
    if value.op in _BINARY:
        is_float = source.dtype in FLOATS and not source.pointer
        kind = 0 if is_float else 1 if source.dtype.startswith("int") else 2
        return f"{_BINARY[value.op][kind]} {typed[0]}, {names[1]}"
    if value.op in CALLS:
        return f"call {callee(value)}({', '.join(typed)})"
    match value.op:
        case "neg":
            return f"fneg {typed[0]}"
        case "select":
            return f"select {', '.join(typed)}"
        case "cast":
            return f"{_conversion(source.dtype, value.dtype)} {typed[0]} to {llvm_type(value.type)}"
        case "reinterpret":
            return f"bitcast {typed[0]} to {llvm_type(value.type)}"
        case "lane":
            return f"extractelement {typed[0]}, i32 {value.detail}"
        case "shuffle":
            lanes = ", ".join(f"i32 {lane}" for lane in value.detail)
            return f"shufflevector {', '.join(typed)}, <{value.lanes} x i32> <{lanes}>"
    raise ValueError(f"the IR has no operation {value.op!r}")


def _conversion(source: str, result: str) -> str:
    signed = source.startswith("int")
    if source in ("half", *FLOATS) and result in FLOATS:
        return "fptrunc" if source == "float64" else "fpext"
    if source in FLOATS:
        return "fptosi" if result.startswith("int") else "fptoui"
    if result in FLOATS:
        return "sitofp" if signed else "uitofp"
    before, after = (int(_SCALARS[dtype][1:]) for dtype in (source, result))
    if before < after:
        return "sext" if signed else "zext"
    return "trunc" if before > after else "bitcast"

"""Quantized factors: bit fields of bytes, which become floats four at a time, with no conversion instruction."""

from __future__ import annotations

import torch

from tfuse.sched import values
from tfuse.sched.values import LOOK_BACK, Field, Value

_BYTE = Field(shift=0, mask=255, flip=0, zero=0)
_SIGNED_BYTE = Field(shift=0, mask=255, flip=128, zero=128)


def decoded(value: Value, depth: int = LOOK_BACK) -> Value:
    """The same float32, with each conversion of a byte as an `unpack`. A conversion issues at an eighth of the rate."""
    if value.op == "convert" and value.dtype == torch.float32 and value.sources[0].dtype in (torch.int8, torch.uint8):
        return _unpacked(value.sources[0], LOOK_BACK)
    if not depth or not (value.op == "round" or (value.op == "map" and value.arg in ("add", "sub", "mul"))):
        return value
    new = values.rebuild(value, lambda source: decoded(source, depth - 1), {})
    zero = new.sources[-1].arg if new.arg == "sub" and new.sources[1].op == "const" else None
    return (_less(new.sources[0], int(zero)) if isinstance(zero, float) and zero.is_integer() else None) or new


def _unpacked(byte: Value, depth: int) -> Value:
    if depth and byte.op == "map" and byte.arg == "where":
        return values.apply("where", byte.sources[0], *(_unpacked(own, depth - 1) for own in byte.sources[1:]))
    whole, field = _field(byte)
    return Value("unpack", torch.float32, field, (whole,))


def _field(byte: Value) -> tuple[Value, Field]:
    """The byte that it is cut out of."""
    number = byte.sources[-1].arg if byte.op == "map" and byte.sources[-1].op == "const" else None
    if isinstance(number, int) and byte.arg in ("bitwise_and", "bitwise_right_shift"):
        whole, (shift, mask, flip, zero) = _field(byte.sources[0])
        if byte.arg == "bitwise_and" and 0 <= number <= mask:
            return whole, Field(shift, number & mask, 0, 0)
        if byte.arg == "bitwise_right_shift" and 0 <= number < mask.bit_length():
            return whole, Field(shift + number, mask >> number, flip >> number, zero >> number)
    return byte, _SIGNED_BYTE if byte.dtype == torch.int8 else _BYTE


def _less(code: Value, zero: int) -> Value | None:
    """An unpacking subtracts anyway. Within these bounds it is exact in any float."""
    if code.op == "map" and code.arg == "where":
        a, b = (_less(own, zero) for own in code.sources[1:])
        return a and b and values.apply("where", code.sources[0], a, b)
    if code.op != "unpack" or not 0 <= (field := code.arg_as(Field)).zero + zero <= 1 << field.mask.bit_length():
        return None
    return Value("unpack", code.dtype, field._replace(zero=field.zero + zero), code.sources)


def is_made_of_codes(factor: Value) -> bool:
    return any(own.op == "load" and _is_a_code(own.buffer.dtype) for own in values.in_order([factor]))


def _is_a_code(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype != torch.bool


def in_halves(value: Value, dtype: torch.dtype) -> Value:
    """What is to be rounded to a two-byte float, computed in that, two at a time, if that changes no bit."""
    if dtype.itemsize != 2 or not any(own.op == "unpack" for own in values.in_order([value])):
        return value
    if value.op == "map" and value.arg in ("add", "sub", "mul"):
        a, b = (_exactly(own, dtype, LOOK_BACK) for own in value.sources)
        return values.apply(value.name, a, b) if a and b else value
    return _exactly(value, dtype, LOOK_BACK) or value


def scaled_in_halves(factor: Value, dtype: torch.dtype) -> Value:
    """For the ordinary cores. Widening a code that is already scaled takes less than subtracting and scaling would."""
    half = in_halves(factor, dtype) if factor.op == "map" and factor.arg == "mul" else factor
    return factor if half is factor else Value("convert", factor.dtype, None, (half,))


def _exactly(value: Value, dtype: torch.dtype, depth: int) -> Value | None:
    if value.op == "unpack":
        return Value("unpack", dtype, value.arg, value.sources)
    if depth and value.op == "map" and value.arg == "where":
        a, b = (_exactly(own, dtype, depth - 1) for own in value.sources[1:])
        return a and b and values.apply("where", value.sources[0], a, b)
    return Value("narrow", dtype, None, (value,)) if values.fits(value, dtype) else None

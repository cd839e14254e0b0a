"""The kernels' instruction set: vectors of 16 float32 lanes, groups of four vectors, and pointers to them.

LLVM lowers these to AVX-512, AVX2 or NEON. Every operation is exactly rounded by IEEE 754, and none may be
reordered or fused, so every processor gives the same bits.

`p[i]` is the i-th vector after the pointer `p`, `p + i` points at it, `group(p, i)` is it and the next three,
and `number(p, k)` is the k-th single float. Assigning to `p[i]` stores a vector or a whole group. Nothing is
bounds-checked. Numbers, vectors and groups broadcast against each other as in NumPy.
"""

import operator
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core.types import float32, intp, void

from pgmech.training.simd.extension import (
    FLOAT,
    INT,
    POINTER,
    VECTOR,
    VECTORS,
    WIDEST,
    define,
    overload,
    repeat,
    shuffle,
)
from pgmech.training.simd.layout import GROUP, LANES

# These exist only in compiled code. The names are for the reader.
Vector: TypeAlias = Any
Group: TypeAlias = Any
Pointer: TypeAlias = Any


def _at(builder: Any, start: Any, index: Any, unit: Any = VECTOR.llvm) -> Any:
    return builder.gep(builder.bitcast(start, unit.as_pointer()), [index], inbounds=True)


def _load(kind: Any, builder: Any, start: Any, index: Any) -> Any:
    return builder.load(builder.bitcast(_at(builder, start, index), kind.as_pointer()), align=4)


def _store(builder: Any, start: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(_at(builder, start, index), value.type.as_pointer()), align=4)


def _number(builder: Any, start: Any, index: Any) -> Any:
    return builder.load(_at(builder, start, index, FLOAT))


def _llvm(name: str, builder: Any, *values: Any) -> Any:
    kind = values[0].type
    name, signature = f"llvm.{name}.v{kind.count}f32", ir.FunctionType(kind, [kind] * len(values))
    return builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, signature, name), values
    )


def _join(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [
            shuffle(builder, low, high, lanes) for low, high in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _split(builder: Any, value: Any, count: int) -> list[Any]:
    return [shuffle(builder, value, value, range(at, at + count)) for at in range(0, value.type.count, count)]


def _add_halves(count: int, builder: Any, value: Any) -> Any:
    while value.type.count > count:
        value = builder.fadd(*_split(builder, value, value.type.count // 2))
    return value


def _add_exponent(builder: Any, value: Any, shifted: Any) -> Any:
    integers = ir.VectorType(INT, value.type.count)
    exponent = builder.shl(builder.bitcast(shifted, integers), integers([23] * integers.count))
    return builder.bitcast(builder.add(builder.bitcast(value, integers), exponent), value.type)


def _spread(builder: Any, start: Any, first: Any) -> Any:
    numbers = [_number(builder, start, builder.add(first, first.type(j))) for j in range(GROUP)]
    return _join(builder, [repeat(builder, one, LANES) for one in numbers])


def _product(by_sum: int, by_term: int, builder: Any, sums: Any, x: Any, numbers: Any) -> Any:
    """sums[j] + Σ_k x[k] · numbers[j · by_sum + k · by_term], written out: LLVM would leave it a loop."""
    parts = _split(builder, sums, LANES)
    for k in range(LANES):
        vector = _load(VECTOR.llvm, builder, x, INT(k))
        for j in range(GROUP):
            factor = repeat(builder, _number(builder, numbers, INT(j * by_sum + k * by_term)), LANES)
            parts[j] = _llvm("fma", builder, vector, factor, parts[j])
    return _join(builder, parts)


def _dot(builder: Any, x: Any, y: Any, result: Any) -> Any:
    for j, part in enumerate(_split(builder, x, LANES)):
        result = _llvm("fma", builder, part, _load(VECTOR.llvm, builder, y, INT(j)), result)
    return result


def _transpose(builder: Any, source: Any, target: Any) -> None:
    """By blocks of 4 × 4, since shuffles within four lanes are the cheap ones on every processor."""

    def quad(row: int, column: int) -> Any:
        return builder.load(_at(builder, source, INT(4 * row + column), ir.VectorType(FLOAT, 4)), align=4)

    def weave(first: Any, second: Any, *pattern: int) -> Any:
        return shuffle(builder, first, second, [at + lane for at in range(0, LANES, 4) for lane in pattern])

    for column in range(4):
        a, b, c, d = (_join(builder, [quad(row, column) for row in range(top, LANES, 4)]) for top in range(4))
        for half in (0, 2):
            pattern = (half, LANES + half, half + 1, LANES + half + 1)
            upper, lower = weave(a, b, *pattern), weave(c, d, *pattern)
            _store(builder, target, INT(4 * column + half), weave(upper, lower, 0, 1, LANES, LANES + 1))
            _store(
                builder, target, INT(4 * column + half + 1), weave(upper, lower, 2, 3, LANES + 2, LANES + 3)
            )


overload(operator.add, POINTER(POINTER, intp), _at)
overload(operator.getitem, VECTOR(POINTER, intp), partial(_load, VECTOR.llvm))
overload(operator.setitem, void(POINTER, intp, WIDEST), _store)
group = define(VECTORS(POINTER, intp), partial(_load, VECTORS.llvm))
number = define(float32(POINTER, intp), _number)
set_number = define(void(POINTER, intp, float32), lambda b, p, k, x: b.store(x, _at(b, p, k, FLOAT)))
skip_numbers = define(POINTER(POINTER, intp), lambda b, p, k: b.bitcast(_at(b, p, k, FLOAT), POINTER.llvm))
# The group whose j-th vector is filled with number(p, k + j).
spread = define(VECTORS(POINTER, intp), _spread)
as_vector = define(VECTOR(VECTOR), lambda b, x: x)
as_group = define(VECTORS(VECTORS), lambda b, x: x)

_UNARY, _BINARY = WIDEST(WIDEST), WIDEST(WIDEST, WIDEST)
overload(operator.add, _BINARY, ir.IRBuilder.fadd)
overload(operator.sub, _BINARY, ir.IRBuilder.fsub)
overload(operator.mul, _BINARY, ir.IRBuilder.fmul)
overload(operator.truediv, _BINARY, ir.IRBuilder.fdiv)
negative = define(_UNARY, ir.IRBuilder.fneg)
absolute = define(_UNARY, partial(_llvm, "fabs"))
sqrt = define(_UNARY, partial(_llvm, "sqrt"))
copysign = define(_BINARY, partial(_llvm, "copysign"))
# x · y + z, rounded once.
fma = define(WIDEST(WIDEST, WIDEST, WIDEST), partial(_llvm, "fma"))
# Both give their second argument if either is NaN.
maximum = define(_BINARY, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
minimum = define(_BINARY, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
# x · 2**n, from x and n + 1.5 · 2**23, a float whose low bits hold n.
add_exponent = define(_BINARY, _add_exponent)

sum_vectors = define(VECTOR(VECTORS), partial(_add_halves, LANES))
sum_lanes = define(float32(VECTOR), lambda b, x: b.extract_element(_add_halves(1, b, x), INT(0)))
# dot(x, p, start) = start + Σ_j x[j] · p[j].
dot = define(VECTOR(VECTORS, POINTER, VECTOR), _dot)
# add_rows(sums, x, m) adds Σ_k m[j, k] · x[k] to sums[j], and add_columns Σ_k m[k, j] · x[k]. Rows hold 16.
add_rows = define(VECTORS(VECTORS, POINTER, POINTER), partial(_product, LANES, 1))
add_columns = define(VECTORS(VECTORS, POINTER, POINTER), partial(_product, 1, LANES))
# Of 16 vectors: lane j of source[i] becomes lane i of target[j].
transpose = define(void(POINTER, POINTER), _transpose)

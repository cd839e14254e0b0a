"""A vector of 16 float32 lanes for Numba, and pointers to arrays of them.

LLVM lowers a vector to AVX-512, AVX2 or NEON registers. Every operation here is exactly rounded by IEEE 754
and none may be reordered or fused, so every processor gives the same bits.

In a kernel, `p[i]` is the i-th vector after the pointer `p`, `p + i` points at it, and `number(p, k)` is the
k-th single float after `p`. Nothing is bounds-checked. Numbers mix with vectors as they do in NumPy.
"""

import operator
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pgmech.training.simd.layout import LANES

# These exist only in compiled code. The names are for the reader.
Vector: TypeAlias = Any
Pointer: TypeAlias = Any

Function = TypeVar("Function", bound=Callable[..., Any])

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def entry(function: Function) -> Function:
    """Compile a function that Python calls. It runs without the interpreter's lock."""
    return cast(Function, numba.njit(nogil=True, **_OPTIONS)(function))


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """Compile a function into its callers, so that its vectors stay in registers."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


class _VectorType(types.Type):
    llvm = _FLOATS


class _PointerType(types.Type):
    llvm = _FLOATS.as_pointer()


_vector, _pointer = _VectorType("Vector"), _PointerType("Pointer")


@register_model(_VectorType)
@register_model(_PointerType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.llvm)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(list(lanes)))


def _convert(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted == _vector and given != _vector:
        single = context.cast(builder, value, given, types.float32)
        first = builder.insert_element(_FLOATS(ir.Undefined), single, _INT(0))
        return _shuffle(builder, first, first, [0] * LANES)
    return context.cast(builder, value, given, wanted)


def _lowering(signature: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """`emit` writes the LLVM code, given arguments already converted to the signature's types."""

    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        triples = zip(values, call.args, signature.args, strict=True)
        result = emit(builder, *(_convert(context, builder, *triple) for triple in triples))
        return context.get_dummy_value() if signature.return_type == types.void else result

    return lower


def _by_arity(signature: Any, typer: Callable[..., Any]) -> Callable[..., Any]:
    """Numba reads the number of arguments from a function's definition."""
    forms = (lambda _, x: typer(x), lambda _, x, y: typer(x, y), lambda _, x, y, z: typer(x, y, z))
    return forms[len(signature.args) - 1]


def _define(signature: Any, emit: Callable[..., Any]) -> Any:
    """A new function for kernels."""
    lower = _lowering(signature, emit)
    return intrinsic(_by_arity(signature, lambda *given: (signature.return_type(*given), lower)))


def _overload(function: Any, signature: Any, emit: Callable[..., Any]) -> None:
    """An operator's meaning for vectors, or for pointers."""
    ours = signature.args[0]

    def typer(*given: Any) -> Any:
        matches = given[0] == ours or (given[1] == ours and isinstance(given[0], types.Number))
        return signature.return_type(*given) if matches else None

    type_callable(function)(lambda context: MethodType(_by_arity(signature, typer), context))
    lower_builtin(function, type(ours), *[types.Any] * (len(signature.args) - 1))(_lowering(signature, emit))
    if ours == _vector:
        lower_builtin(function, types.Number, _VectorType)(_lowering(signature, emit))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(values))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, values)

    return emit


def _at(builder: Any, start: Any, index: Any, unit: Any = _FLOATS) -> Any:
    return builder.gep(builder.bitcast(start, unit.as_pointer()), [index], inbounds=True)


def _total(builder: Any, vector: Any) -> Any:
    while (half := vector.type.count // 2) >= 1:
        low, high = (_shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half))
        vector = builder.fadd(low, high)
    return builder.extract_element(vector, _INT(0))


def _add_exponent(builder: Any, vector: Any, shifted: Any) -> Any:
    exponent = builder.shl(builder.bitcast(shifted, _INTS), _INTS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(vector, _INTS), exponent), _FLOATS)


def _transpose(builder: Any, source: Any, target: Any) -> None:
    """By blocks of 4 × 4, since shuffles within four lanes are the cheap ones on every processor."""
    quad = ir.VectorType(_FLOAT, 4)

    def join(parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        return _shuffle(
            builder, join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :]), range(4 * len(parts))
        )

    def weave(first: Any, second: Any, pattern: tuple[int, ...]) -> Any:
        return _shuffle(builder, first, second, [at + lane for at in range(0, LANES, 4) for lane in pattern])

    for column in range(4):
        a, b, c, d = (
            join(
                [
                    builder.load(_at(builder, source, _INT(4 * row + column), quad), align=4)
                    for row in range(top, LANES, 4)
                ]
            )
            for top in range(4)
        )
        for half in (0, 2):
            pattern = (half, LANES + half, half + 1, LANES + half + 1)
            upper, lower = weave(a, b, pattern), weave(c, d, pattern)
            for odd in (0, 1):
                row = weave(upper, lower, (2 * odd, 2 * odd + 1, LANES + 2 * odd, LANES + 2 * odd + 1))
                builder.store(row, _at(builder, target, _INT(4 * column + half + odd)), align=4)


_UNARY, _BINARY = _vector(_vector), _vector(_vector, _vector)
_overload(operator.add, _BINARY, ir.IRBuilder.fadd)
_overload(operator.sub, _BINARY, ir.IRBuilder.fsub)
_overload(operator.mul, _BINARY, ir.IRBuilder.fmul)
_overload(operator.truediv, _BINARY, ir.IRBuilder.fdiv)
_overload(operator.add, _pointer(_pointer, types.intp), _at)
_overload(operator.getitem, _vector(_pointer, types.intp), lambda b, p, i: b.load(_at(b, p, i), align=4))
_overload(
    operator.setitem,
    types.void(_pointer, types.intp, _vector),
    lambda b, p, i, x: b.store(x, _at(b, p, i), align=4),
)

splat = _define(_UNARY, lambda b, x: x)
negative = _define(_UNARY, lambda b, x: b.fneg(x))
absolute = _define(_UNARY, _llvm("fabs"))
sqrt = _define(_UNARY, _llvm("sqrt"))
copysign = _define(_BINARY, _llvm("copysign"))
# x * y + z, rounded once.
fma = _define(_vector(_vector, _vector, _vector), _llvm("fma"))
# Both give their second argument if either is NaN.
maximum = _define(_BINARY, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
minimum = _define(_BINARY, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
# x * 2**n, from x and n + 1.5 * 2**23, a float whose low bits hold n.
add_exponent = _define(_BINARY, _add_exponent)
# The sum of the lanes, by halving.
total = _define(types.float32(_vector), _total)
number = _define(types.float32(_pointer, types.intp), lambda b, p, k: b.load(_at(b, p, k, _FLOAT)))
set_number = _define(
    types.void(_pointer, types.intp, types.float32), lambda b, p, k, x: b.store(x, _at(b, p, k, _FLOAT))
)
# Of 16 vectors: lane j of source[i] becomes lane i of target[j].
transpose = _define(types.void(_pointer, _pointer), _transpose)


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """The start of a contiguous float32 array."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(context.make_array(array)(context, builder, values[0]).data, _PointerType.llvm)

    return _pointer(array), lower

"""What Numba needs to know of SIMD vectors: their types, and how to add a function or an operator."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pgmech.spec import Spec
from pgmech.training.simd.layout import GROUP, LANES, Layout, layout_of

Function = TypeVar("Function", bound=Callable[..., Any])
# Writes LLVM code, given a builder and the arguments.
Emit = Callable[..., Any]

FLOAT, INT = ir.FloatType(), ir.IntType(32)
# No division checks, no reference counting, and no wrappers that nothing calls.
_jit: Any = partial(numba.njit, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)


def entry(function: Function) -> Function:
    """Compile a function that Python calls. It runs without the interpreter's lock."""
    return cast(Function, _jit(nogil=True)(function))


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return cast(Function, _jit(no_cpython_wrapper=True)(function))


def inline(function: Function) -> Function:
    """Compile a function into its callers, so that its vectors stay in registers."""
    return cast(Function, _jit(no_cpython_wrapper=True, forceinline=True)(function))


def paste(function: Function) -> Function:
    """Copy a function into its one caller. Compiling it apart would optimize all that it calls once more."""
    return cast(Function, _jit(inline="always")(function))


class _Floats(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"Floats{count}")
        self.llvm = ir.VectorType(FLOAT, count)


class _Pointer(types.Type):
    llvm = ir.VectorType(FLOAT, LANES).as_pointer()


@register_model(_Floats)
@register_model(_Pointer)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.llvm)  # type: ignore[no-untyped-call]


VECTOR, VECTORS, POINTER = _Floats(LANES), _Floats(GROUP * LANES), _Pointer("Pointer")
# In a signature: a group of vectors if any argument is one, or else a vector.
WIDEST = types.Opaque("widest")


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT, len(lanes))(list(lanes)))


def repeat(builder: Any, value: Any, count: int) -> Any:
    """A number or a vector, repeated to fill `count` lanes."""
    if value.type == FLOAT:
        value = builder.insert_element(ir.VectorType(FLOAT, 1)(ir.Undefined), value, INT(0))
    size = value.type.count
    return value if size == count else shuffle(builder, value, value, [lane % size for lane in range(count)])


def _resolve(kind: Any, given: Sequence[Any]) -> Any:
    return (VECTORS if VECTORS in given else VECTOR) if kind == WIDEST else kind


def _lowering(signature: Any, emit: Emit) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        def convert(value: Any, given: Any, wanted: Any) -> Any:
            if not isinstance(wanted := _resolve(wanted, call.args), _Floats):
                return context.cast(builder, value, given, wanted)
            if not isinstance(given, _Floats):
                value = context.cast(builder, value, given, types.float32)
            return repeat(builder, value, wanted.llvm.count)

        result = emit(builder, *map(convert, values, call.args, signature.args))
        return context.get_dummy_value() if signature.return_type == types.void else result

    return lower


def _with_arity(signature: Any, typer: Callable[..., Any]) -> Callable[..., Any]:
    """Numba reads the number of arguments from a function's definition."""
    return (
        lambda _, a: typer(a),
        lambda _, a, b: typer(a, b),
        lambda _, a, b, c: typer(a, b, c),
    )[len(signature.args) - 1]


def define(signature: Any, emit: Emit) -> Any:
    """A new function for kernels."""

    def typer(*given: Any) -> Any:
        return _resolve(signature.return_type, given)(*given), _lowering(signature, emit)

    return intrinsic(_with_arity(signature, typer))


def overload(function: Any, signature: Any, emit: Emit) -> None:
    """An operator's meaning for pointers, or for vectors."""
    forms: list[tuple[type, ...]] = [(_Floats, _Floats), (_Floats, types.Number), (types.Number, _Floats)]
    if signature.args[0] == POINTER:
        forms = [(_Pointer, *[types.Type] * (len(signature.args) - 1))]

    def typer(*given: Any) -> Any:
        fits = any(all(map(isinstance, given, form)) for form in forms)
        return _resolve(signature.return_type, given)(*given) if fits else None

    type_callable(function)(lambda context: MethodType(_with_arity(signature, typer), context))
    for form in forms:
        lower_builtin(function, *form)(_lowering(signature, emit))  # type: ignore[no-untyped-call]


@intrinsic
def _pointer(_: Any, array: Any) -> Any:
    """The start of a contiguous float32 array."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.bitcast(context.make_array(array)(context, builder, values[0]).data, POINTER.llvm)

    return POINTER(array), lower


@intrinsic
def _read_layout(_: Any, fields: Any) -> Any:
    """The `Layout` flattened into this array. Numba takes 14 µs to accept nested tuples from Python."""
    layout = numba.typeof(layout_of(Spec()))  # type: ignore[no-untyped-call]

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        start = context.make_array(fields)(context, builder, values[0]).data
        return builder.load(builder.bitcast(start, context.get_value_type(layout).as_pointer()))

    return layout(fields), lower


def _atomic(operation: str) -> Callable[[Any, int, int], int]:
    """A function that changes `array[index]` by `value` in one step, and returns what was there."""

    def typer(_: Any, array: Any, index: Any, value: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            start = context.make_array(array)(context, builder, values[0]).data
            return builder.atomic_rmw(operation, builder.gep(start, [values[1]]), values[2], "seq_cst")

        return types.int64(array, types.int64, types.int64), lower

    return cast(Callable[[Any, int, int], int], intrinsic(typer))


@intrinsic
def _call_at(_: Any, address: Any, arguments: Any) -> Any:
    """Call the compiled entry at this address. Numba would copy all its code into the caller."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        convention, kinds = context.call_conv, tuple(arguments)
        function = builder.inttoptr(values[0], convention.get_function_type(types.none, kinds).as_pointer())
        given = [builder.extract_value(values[1], place) for place in range(len(kinds))]
        convention.call_function(builder, function, types.none, kinds, given)
        return context.get_dummy_value()

    return types.none(address, arguments), lower


def address_of(function: Any) -> int:
    """Where a compiled entry's code lies in this process, for `call_at`."""
    [compiled] = function.overloads.values()
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


atomic_add, atomic_set = _atomic("add"), _atomic("xchg")
call_at = cast(Callable[[int, tuple[Any, ...]], None], _call_at)
pointer = cast(Callable[[Any], Any], _pointer)
read_layout = cast(Callable[[Any], Layout], _read_layout)
# Gives the core to any other thread that wants it.
sched_yield = cast(Callable[[], int], types.ExternalFunction("sched_yield", types.int32()))

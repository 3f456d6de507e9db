"""Explicit float32 SIMD vectors for Numba, whose auto-vectorizer does not keep a tile of accumulators in registers.

A vector may have any width; LLVM splits it across the host's registers. Arrays must be C-contiguous and are addressed
by flat element offsets, without bounds checks. Numba's cache does not detect edits to this file: clear `__pycache__`
after one.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gpulinks_kernels.caching import jit_cached

_FORCED_FEATURES = getattr(numba.config, "CPU_FEATURES", None)
HAS_AVX512 = "+avx512f" in (codegen.get_host_cpu_features() if _FORCED_FEATURES is None else _FORCED_FEATURES)
VECTOR_WIDTH = 16 if HAS_AVX512 else 8

jit_kernel = partial(jit_cached, error_model="numpy")
# Functions called only from kernels need no Python or C wrapper, which saves compile time.
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# They do not allocate either, so array reference counting, which uses atomic instructions, is disabled.
_NO_REFCOUNTING: dict[str, Any] = {"_nrt": False}
jit_inline: Any = numba.njit(error_model="numpy", forceinline=True, **_NO_WRAPPERS, **_NO_REFCOUNTING)
_intrinsic: Any = intrinsic(prefer_literal=True)
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


@numba.njit(**_NO_WRAPPERS)
def allocate_aligned(size: int) -> np.ndarray:
    """Return float32 zeros [size] aligned to a cache line. Callable only from kernels."""
    padded = np.zeros(size + 16, np.float32)
    start = -np.intp(padded.ctypes.data) % 64 // 4
    return padded[start : start + size]


def copy_aligned(values: np.ndarray) -> np.ndarray:
    """Return a flat float32 copy of `values`, aligned to a cache line. Callable from Python."""
    copy = allocate_aligned.py_func(values.size)
    copy.reshape(values.shape)[...] = values
    return copy


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


def _make_index_vector(indexes: Any) -> ir.Constant:
    return ir.Constant(ir.VectorType(_INT, len(indexes)), list(indexes))


def _emit_broadcast(builder: Any, value: Any, width: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, _INT(0))
    return builder.shuffle_vector(single, single, _make_index_vector([0] * width))


def _emit_as_vector(context: Any, builder: Any, value: Any, value_type: Any, width: int) -> Any:
    if isinstance(value_type, Vector):
        return value
    return _emit_broadcast(builder, context.cast(builder, value, value_type, types.float32), width)


def _emit_address(context: Any, builder: Any, value_type: Any, array: Any, offset: Any, width: int) -> Any:
    element = builder.gep(context.make_array(value_type)(context, builder, array).data, [offset])
    return builder.bitcast(element, ir.VectorType(context.get_data_type(value_type.dtype), width).as_pointer())


def _emit_call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def _emit_vector_intrinsic(builder: Any, name: str, *operands: Any) -> Any:
    return _emit_call(builder, f"{name}.v{operands[0].type.count}f32", operands[0].type, *operands)


def _define_elementwise(emit_operation: Callable[..., Any], *operands: Any) -> Any:
    """Return the signature and code generator of an elementwise operation. Scalar operands are broadcast."""
    result = next(value_type for value_type in operands if isinstance(value_type, Vector))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit_operation(
            builder,
            *(_emit_as_vector(context, builder, value, value_type, result.width) for value, value_type in pairs),
        )

    return result(*operands), generate_code


def _define_operator(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda left, right: left if isinstance(left, Vector) else None)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, code = _define_elementwise(getattr(ir.IRBuilder, instruction), *signature.args)
        return code(context, builder, signature, values)

    lower_builtin(symbol, Vector, types.Any)(generate_code)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@_intrinsic
def broadcast_scalar(_: Any, value: Any, width: Any) -> Any:
    """Return a vector of `width` copies of `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_as_vector(context, builder, values[0], value, width.literal_value)

    return Vector(width.literal_value)(value, width), generate_code


@_intrinsic
def make_element_indexes(_: Any) -> Any:
    """Return the vector 0, 1, ..., VECTOR_WIDTH - 1."""
    return Vector(VECTOR_WIDTH)(), lambda *_: ir.Constant(
        ir.VectorType(_FLOAT, VECTOR_WIDTH), [float(n) for n in range(VECTOR_WIDTH)]
    )


@_intrinsic
def load_vector(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """Load `width` elements of a float32 or uint8 `array` at `offset` as a float32 vector."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = builder.load(
            _emit_address(context, builder, array, values[0], values[1], width.literal_value), align=1
        )
        return loaded if array.dtype == types.float32 else builder.uitofp(loaded, context.get_value_type(vector))

    vector = Vector(width.literal_value)
    return vector(array, types.intp, width), generate_code


@_intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` in the float32 `array` at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _emit_address(context, builder, array, values[0], values[1], vector.width), align=1)

    return types.none(array, types.intp, vector), generate_code


def _emit_full_or_masked(
    builder: Any, count: Any, emit_full: Callable[[], Any], emit_masked: Callable[[Any], Any]
) -> None:
    """Emit a masked move only if `count` < VECTOR_WIDTH, because masked moves are slow on some processors."""
    with builder.if_else(builder.icmp_signed(">=", count, count.type(VECTOR_WIDTH)), likely=True) as (then, otherwise):
        with then:
            emit_full()
        with otherwise:
            limit = _emit_broadcast(builder, builder.trunc(count, _INT), VECTOR_WIDTH)
            emit_masked(builder.icmp_signed("<", _make_index_vector(range(VECTOR_WIDTH)), limit))


def _emit_masked_move(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    return _emit_call(builder, f"llvm.masked.{name}.v{VECTOR_WIDTH}f32.p0", result, *operands)


@_intrinsic
def load_masked(_: Any, array: Any, offset: Any, count: Any, fill: Any) -> Any:
    """Load up to VECTOR_WIDTH elements at `offset`. Elements from index `count` on are set to `fill`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_address(context, builder, array, values[0], values[1], VECTOR_WIDTH)
        fill_vector = _emit_as_vector(context, builder, values[3], fill, VECTOR_WIDTH)
        slot = cgutils.alloca_once(builder, fill_vector.type)
        _emit_full_or_masked(
            builder,
            values[2],
            lambda: builder.store(builder.load(address, align=4), slot),
            lambda mask: builder.store(
                _emit_masked_move(builder, "load", fill_vector.type, address, _INT(4), mask, fill_vector), slot
            ),
        )
        return builder.load(slot)

    return Vector(VECTOR_WIDTH)(array, types.intp, types.intp, fill), generate_code


@_intrinsic
def store_masked(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Store the first `count` elements of `vector`, at most VECTOR_WIDTH, at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, array, values[0], values[1], VECTOR_WIDTH)
        _emit_full_or_masked(
            builder,
            values[2],
            lambda: builder.store(values[3], address, align=4),
            lambda mask: _emit_masked_move(builder, "store", ir.VoidType(), values[3], address, _INT(4), mask),
        )

    return types.none(array, types.intp, types.intp, vector), generate_code


@_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the element at `offset` into the L2 cache. An out-of-bounds `offset` is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_emit_address(context, builder, array, values[0], values[1], 1), cgutils.voidptr_t)
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    return types.none(array, types.intp), generate_code


@_intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    """Atomically increment element 0 of the int64 array `counter` and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = context.make_array(counter)(context, builder, values[0]).data
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate_code


@_intrinsic
def extract_element(_: Any, vector: Any, index: Any) -> Any:
    return types.float32(vector, types.intp), lambda _, builder, __, values: builder.extract_element(*values)


@_intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return _define_elementwise(
        lambda builder, *values: _emit_vector_intrinsic(builder, "llvm.fmuladd", *values), left, right, addend
    )


@_intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    return _define_elementwise(lambda builder, value: _emit_vector_intrinsic(builder, "llvm.sqrt", value), vector)


def _make_selector(comparison: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.select(builder.fcmp_ordered(comparison, left, right), left, right)


@_intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    return _define_elementwise(_make_selector(">"), left, right)


@_intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    return _define_elementwise(_make_selector("<"), left, right)


@_intrinsic
def select_less(_: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` where `left < right` and `if_false` elsewhere."""

    def emit_operation(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", left, right), if_true, if_false)

    return _define_elementwise(emit_operation, left, right, if_true, if_false)


@_intrinsic
def shuffle_xor(_: Any, vector: Any, distance: Any) -> Any:
    """Set element i to element i XOR `distance`: one step of a butterfly reduction."""
    order = _make_index_vector([(index ^ distance.literal_value) % vector.width for index in range(vector.width)])
    return vector(vector, distance), lambda _, builder, __, values: builder.shuffle_vector(values[0], values[0], order)


def _define_reduction(combine: Callable[..., Any], vector: Vector) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        while (half := value.type.count // 2) > 0:
            halves = (_make_index_vector(range(start, start + half)) for start in (0, half))
            value = combine(builder, *(builder.shuffle_vector(value, value, order) for order in halves))
        return builder.extract_element(value, _INT(0))

    return types.float32(vector), generate_code


@_intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    return _define_reduction(_make_selector("<"), vector)


@_intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    return _define_reduction(_make_selector(">"), vector)


@_intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    return _define_reduction(ir.IRBuilder.fadd, vector)


@_intrinsic
def transpose_block(
    _: Any, source: Any, start: Any, stride: Any, target: Any, target_start: Any, target_stride: Any
) -> Any:
    """Transpose a VECTOR_WIDTH x VECTOR_WIDTH block of `source`, whose row stride is `stride`, into `target`."""
    half = VECTOR_WIDTH // 2
    interleave_masks = [
        _make_index_vector([base + index // 2 + index % 2 * VECTOR_WIDTH for index in range(VECTOR_WIDTH)])
        for base in (0, half)
    ]

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def emit_addresses(value_type: Any, array: Any, first: Any, row_stride: Any) -> list[Any]:
            offsets = [builder.add(first, builder.mul(row_stride, row_stride.type(row))) for row in range(VECTOR_WIDTH)]
            return [_emit_address(context, builder, value_type, array, offset, VECTOR_WIDTH) for offset in offsets]

        rows = [builder.load(address, align=1) for address in emit_addresses(source, *values[:3])]
        for _ in range(VECTOR_WIDTH.bit_length() - 1):
            rows = [
                builder.shuffle_vector(rows[row], rows[row + half], mask)
                for row in range(half)
                for mask in interleave_masks
            ]
        for row, address in zip(rows, emit_addresses(target, *values[3:]), strict=True):
            builder.store(row, address, align=1)

    return types.none(source, types.intp, types.intp, target, types.intp, types.intp), generate_code

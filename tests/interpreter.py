"""Makes Triton's interpreter faster, without changing a bit of what it computes.

Most of its time goes into patching `triton.language` at every call of a jit function, and into
checking and converting the types of each operation. Here the patches are applied once. An operation
goes through Triton's own code the first time that it meets a combination of types, and that result
must equal NumPy's. Later calls with those types go to NumPy directly. A store that needs no
conversion skips the checks altogether.

This relies on the interpreter's internals, so under a release that it has not been tried with, it
only repairs the broadcast of booleans.
"""

from types import SimpleNamespace

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

TRIED_RELEASES = ("3.6.", "3.8.", "3.9.")

_semantic, _handle, _tensor = interpreter.interpreter_semantic, interpreter.TensorHandle, tl.tensor
_new = object.__new__


def install():
    """Patch the interpreter for the rest of this process."""
    builder = interpreter.interpreter_builder
    builder.create_splat = _keeping_booleans(builder.create_splat)
    if not triton.__version__.startswith(TRIED_RELEASES):
        return
    # The interpreter patches the modules that a function can see, which here are both.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)
    # Outside debug mode, the result of each check for integer overflow is thrown away.
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    for name, formula in OPERATORS.items():
        setattr(_tensor, name, _by_types(getattr(_tensor, name), formula))
    for name, formula in FUNCTIONS.items():
        setattr(tl, name, _by_types(getattr(tl, name), formula))
    tl.store = _direct_stores(tl.store)
    _semantic.scalar_constant = _constants(_semantic.scalar_constant)


def _keeping_booleans(splat):
    """Wrap the broadcast of a scalar.

    The interpreter gives a comparison's result the type of its operands, and so broadcasts it as
    integers. From release 3.9 on, it refuses such a mask.
    """

    def call(result_type, scalar):
        return splat(
            result_type, _handle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar
        )

    return call


def _by_types(operation, formula):
    """Wrap an operation. `formula` takes its result and arguments, and returns a NumPy function."""
    known = {}

    def call(*arguments, **keywords):
        keywords.pop("_semantic", None)
        keywords.pop("eviction_policy", None)  # Inductor gives this hint to the cache.
        values = (*arguments, *keywords.values()) if keywords else arguments
        key = (
            *keywords,
            *[x.type.name if type(x) is _tensor else _constant_key(x) for x in values],
        )
        arrays = [x.handle.data if type(x) is _tensor else _unwrap(x) for x in values]
        if shortcut := known.get(key):
            compute, fields, dtype = shortcut
            handle, result = _new(_handle), _new(_tensor)
            handle.__dict__ = {"data": compute(*arrays), "dtype": dtype, "attr": {}}
            result.__dict__ = {**fields, "handle": handle}
            return result
        result = operation(*arguments, **keywords)
        if key not in known:
            known[key] = None
            if compute := formula(result, *values):
                ours, theirs = compute(*arrays), result.handle.data
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), key
                assert np.array_equal(ours, theirs, equal_nan=True), key
                known[key] = compute, dict(vars(result)), result.handle.dtype
        return result

    return call


def _direct_stores(store):
    """Wrap `tl.store`. Values of the pointers' own type need nothing but to be broadcast."""

    def call(pointers, values, mask=None, *options, **keywords):
        is_plain = type(values) is _tensor and type(mask) is _tensor and not (options or keywords)
        if not (is_plain and values.dtype.is_floating() and mask.dtype.is_bool()):
            return store(pointers, values, mask, *options, **keywords)
        if values.dtype.name != pointers.dtype.element_ty.name:
            return store(pointers, values, mask)
        addresses = pointers.handle.data
        arrays = (np.broadcast_to(x.handle.data, addresses.shape) for x in (values, mask))
        return interpreter._interpreter.store(addresses, *arrays)

    return call


def _unwrap(x):
    return x.value if type(x) is tl.constexpr else x


def _constant_key(x):
    return x if type(x) is int else repr(x)


def _constants(make):
    known = {}

    def scalar_constant(value, dtype):
        key = repr(value), dtype.name
        if key not in known:
            known[key] = make(value, dtype)
        return known[key]

    return scalar_constant


def _arithmetic(function):
    """Both operands take the result's type."""

    def formula(result, *operands):
        dtype = result.handle.data.dtype
        if result.dtype.is_ptr() or result.dtype.is_bf16():
            return None
        return lambda a, b: function(np.asarray(a, dtype), np.asarray(b, dtype))

    return formula


def _add(result, a, b):
    if not a.dtype.is_ptr():
        return _arithmetic(np.add)(result)
    size = max(1, a.dtype.element_ty.primitive_bitwidth // 8)
    return lambda address, offset: address + (np.asarray(offset, np.int64) * size).view(np.uint64)


def _comparison(function):
    return lambda result, a, b: function if a.dtype.is_int() else None


def _cast(result, x, dtype, *options):
    if options or any(t.is_ptr() or t.is_bf16() for t in (x.dtype, dtype)):
        return None
    target = result.handle.data.dtype
    return lambda x, _: x.astype(target)


def _load(result, pointers, mask=None, other=0, *options):
    if mask is None and not (result.dtype.is_bf16() or result.dtype.is_bool()):
        everywhere, fill = np.ones_like(result.handle.data, bool), np.zeros_like(result.handle.data)
        return lambda x, *_: interpreter._interpreter.load(x, everywhere, fill, fill.dtype)
    if not isinstance(mask, _tensor) or isinstance(other, _tensor) or result.dtype.is_bf16():
        return None
    if result.handle.data.shape != pointers.handle.data.shape or not result.dtype.is_floating():
        return None
    fill = np.full_like(result.handle.data, _unwrap(other))

    def load(addresses, mask, *_):
        """Triton's own loop is slow, so it gets only the addresses that the mask lets through."""
        values, mask = fill.copy(), np.broadcast_to(mask.astype(bool, copy=False), fill.shape)
        if len(chosen := addresses[mask]):
            everywhere = np.ones(len(chosen), bool)
            values[mask] = interpreter._interpreter.load(chosen, everywhere, fill[mask], fill.dtype)
        return values

    return load


def _same_shape(result, *_):
    shape = result.handle.data.shape
    return lambda x, *_: x.reshape(shape)


def _constant(result, *_):
    return lambda *_: result.handle.data


def _fma(result, *operands):
    is_float32 = all(isinstance(x, _tensor) and x.dtype.is_fp32() for x in operands)
    # Triton's own function computes it, because only some releases round the product.
    builder = interpreter.interpreter_builder

    def fma(*arrays):
        return builder.create_fma(*(_handle(x, tl.float32) for x in arrays)).data

    return fma if is_float32 else None


def _where(result, *_):
    if not result.dtype.is_fp32():
        return None
    return lambda *operands: np.where(*operands).astype(np.float32, copy=False)


def _sum(result, x, *options):
    is_plain = x.dtype.is_fp32() and len(options) == 1 and len(x.shape) > 1
    return np.sum if is_plain and type(_unwrap(options[0])) is int else None


def _dot(result, *operands):
    if (
        len(operands) != 3
        or not isinstance(operands[2], _tensor)
        or not operands[0].dtype.is_fp16()
    ):
        return None
    return lambda a, b, total: np.matmul(a, b, dtype=total.dtype) + total


OPERATORS = {
    "__add__": _add,
    "__radd__": _add,
    "__sub__": _arithmetic(np.subtract),
    "__mul__": _arithmetic(np.multiply),
    "__rmul__": _arithmetic(np.multiply),
    "__and__": _arithmetic(np.bitwise_and),
    # As in C, Triton's division rounds towards zero.
    "__mod__": _arithmetic(np.fmod),
    "__floordiv__": _arithmetic(lambda a, b: (a - np.fmod(a, b)) // b),
    "__lt__": _comparison(np.less),
    "__le__": _comparison(np.less_equal),
    "__gt__": _comparison(np.greater),
    "__ge__": _comparison(np.greater_equal),
    "__eq__": _comparison(np.equal),
    "__ne__": _comparison(np.not_equal),
    "__getitem__": _same_shape,
    "reshape": _same_shape,
    "to": _cast,
}
FUNCTIONS = {
    "arange": _constant,
    "zeros": _constant,
    "zeros_like": _constant,
    "reshape": _same_shape,
    "load": _load,
    "where": _where,
    "sum": _sum,
    "fma": _fma,
    "dot": _dot,
}

"""Removes redundant work from Triton's interpreter, which dominates the run time of the op tests."""

import dataclasses
import functools


@functools.cache
def speed_up_interpreter():
    from triton.runtime import interpreter

    # The interpreter computes overflow checks for each integer operation, and then ignores them outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _patch_language_once_per_launch(interpreter)
    _cache_type_metadata(interpreter)


def _patch_language_once_per_launch(interpreter):
    """The interpreter otherwise patches `triton.language` at each call of a device function."""
    patched_packages, run_grid = set(), interpreter.GridExecutor.__call__
    call_function = interpreter.InterpretedFunction.__call__

    def run_grid_unpatched(executor, *args, **kwargs):
        patched_packages.clear()
        return run_grid(executor, *args, **kwargs)

    def call_function_patched_once(function, *args, **kwargs):
        # Triton's standard library imports `triton.language.core`, which is patched separately.
        package = function.fn.__module__.partition(".")[0]
        if package in patched_packages:
            return function.rewrite()(*args, **kwargs)
        patched_packages.add(package)
        return call_function(function, *args, **kwargs)

    interpreter.GridExecutor.__call__ = run_grid_unpatched
    interpreter.InterpretedFunction.__call__ = call_function_patched_once


def _cache_type_metadata(interpreter):
    """Every operation otherwise rebuilds and revalidates the same block types, shapes and NumPy dtypes."""
    block_type, tensor = interpreter.tl.block_type, interpreter.tl.tensor
    init_block_type, init_tensor, get_numpy_dtype = block_type.__init__, tensor.__init__, interpreter._get_np_dtype
    block_attributes, tensor_attributes, numpy_dtypes = {}, {}, {}

    def init_cached_block_type(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in block_attributes:
            init_block_type(self, element_ty, shape)
            block_attributes[key] = vars(self).copy()
        vars(self).update(block_attributes[key])

    def init_cached_tensor(self, handle, type):
        if type.name not in tensor_attributes:
            init_tensor(self, None, type)
            tensor_attributes[type.name] = vars(self).copy()
        vars(self).update(tensor_attributes[type.name], handle=handle)

    def get_cached_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = get_numpy_dtype(dtype)
        return numpy_dtypes[dtype.name]

    block_type.__init__, tensor.__init__ = init_cached_block_type, init_cached_tensor
    interpreter._get_np_dtype = get_cached_numpy_dtype

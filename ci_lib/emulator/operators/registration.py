"""Replaces the kernels that need CANN. This opens no chip, so a warm parent does it once for all its forks."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Callable

import torch

from ci_lib.emulator import references
from ci_lib.emulator.gaps import not_emulated
from ci_lib.emulator.operators import formulas, inductor
from ci_lib.emulator.operators.formulas.table import own_autograd
from ci_lib.emulator.operators.kernel import Kernel, find_operator

__tracebackhide__ = True
_Key = torch._C.DispatchKey

# These only allocate, copy or call other operators, so they run on the emulated runtime as they are.
# Views do too, and their schemas show them.
_RUN_AS_THEY_ARE = frozenset(
    """
    empty empty_like empty_strided new_empty_strided resize_ resize_as_ set_ as_strided_ is_set_to record_stream
    is_pinned _pin_memory copy_ _copy_from_and_resize _to_copy clone _lazy_clone _local_scalar_dense _to_sparse
    flatten_dense_tensors tril_indices triu_indices scaled_dot_product_attention

    copy_memory_ get_npu_format get_storage_size npu_change_data_ptr empty_with_format unsafe_empty_with_format
    npu_format_cast npu_format_cast_ _npu_format_cast npu_reshape
    npu_dtype_cast npu_dtype_cast_ npu_dtype_cast_backward _npu_dtype_cast _npu_dtype_cast_backward
    _npu_silent_check _npu_silent_check_v2 _npu_silent_check_v3
    """.split()  # noqa: SIM905
)
# On a chip, each is one operator with one derivative. DTensor and selective checkpointing can tell.
_OWN_DERIVATIVE = frozenset({"matmul", "matmul_backward", "repeat_interleave"})
# These may take or give tensors of the host beside the device's, so they are made of other operators.
_SPAN_DEVICES = frozenset({"aten::_foreach_copy_", "aten::_pack_padded_sequence", "aten::index_put_"})
_INDEX_PUT = "aten::_index_put_impl_"

_with_user_kernel: set[str] = set()


@functools.cache
def install() -> None:
    with_formula = (name for name in formulas.operators() if name.startswith("aten::") and _schema(name))
    for name in sorted({*_registered("PrivateUse1", "aten"), *with_formula}):
        if _needs_cann(name):
            _register(name, _Key.PrivateUse1, _aten_kernel(name))
    for name in _registered("PrivateUse1", "npu"):
        # One that has a CPU kernel too is written in Python.
        if _needs_cann(name) and not _has_kernel(name, "CPU") and not _calls_its_private_form(name):
            _register(name, _Key.PrivateUse1, Kernel(name, formulas.find))
    for name in _registered("AutogradPrivateUse1", "aten"):
        if _needs_cann(name) and _base_name(name) not in _OWN_DERIVATIVE:
            # torch_npu's derivative would need a backward operator of its own, so torch's takes its place.
            key = _Key.Autograd if _has_kernel(name, "Autograd") else _Key.CompositeImplicitAutograd
            if _has_kernel(name, key.name):
                _register(name, _Key.AutogradPrivateUse1, functools.partial(_run_at, key, name))

    _hide_from_dynamo(Kernel.__call__)
    _hide_from_dynamo(_put_by_index)
    _hide_from_dynamo(_run_at)
    inductor.install()

    references.listeners.append(_register_user_kernel)
    # Not before a chip is opened, since a fork has other variables than its warm parent.
    torch.npu._lazy_call(_register_user_kernels)
    torch.npu._lazy_call(_refuse_compiling)


def _refuse_compiling() -> None:
    """CANN hears of this option only if it is set after a chip has been opened."""
    if not torch.npu.is_jit_compile_false():
        not_emulated("jit_compile=True")


def _registered(key: str, namespace: str) -> list[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [name for name in names if name.startswith(f"{namespace}::") and _schema(name)]


@functools.cache
def _schema(name: str) -> Any:
    """Return None for a kernel that belongs to no operator. torch_npu registers some hundreds."""
    packet, _, overload = name.partition(".")
    return torch._C._get_schema(packet, overload) if name in _defined() else None


@functools.cache
def _defined() -> frozenset[str]:
    schemas = torch._C._jit_get_all_schemas()
    return frozenset(f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in schemas)


def _base_name(name: str) -> str:
    return name.partition("::")[2].partition(".")[0]


def _has_kernel(name: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


def _needs_cann(name: str) -> bool:
    if _base_name(name) in _RUN_AS_THEY_ARE:
        return False
    return not any(result.alias_info and not result.alias_info.is_write for result in _schema(name).returns)


def _calls_its_private_form(name: str) -> bool:
    """Newer releases put the kernel and the derivative of some `npu_x` in `_npu_x`."""
    private = f"npu::_{_base_name(name)}"
    return formulas.find(private) is not None and private in _defined()


def _aten_kernel(name: str) -> Callable[..., Any]:
    # torch's own factories allocate on the device and then fill, so the allocator's limit comes first.
    is_factory = any(argument.name == "device" for argument in _schema(name).arguments)
    if (is_factory or name in _SPAN_DEVICES) and _has_kernel(name, "CompositeExplicitAutograd"):
        return functools.partial(_run_at, _Key.CompositeExplicitAutograd, name)
    kernel = Kernel(name, formulas.find)
    return functools.partial(_put_by_index, kernel) if name == _INDEX_PUT else kernel


def _put_by_index(kernel: Kernel, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch_npu leaves a target on the host to torch, which accepts a scalar of any device."""
    if target.is_cpu:
        return _run_at(_Key.CPU, _INDEX_PUT, target, *args, **kwargs)
    return kernel(target, *args, **kwargs)


def _run_at(key: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Give the device's tensors to a kernel of torch's own that only calls other operators."""
    with torch._C.DisableTorchFunction():
        return find_operator(name)._op_dk(key, *args, **kwargs)


def _register_user_kernels() -> None:
    for name in references.operators():
        _register_user_kernel(name)


def _register_user_kernel(name: str) -> None:
    if name in _with_user_kernel:
        return
    _with_user_kernel.add(name)
    kernel = Kernel(name, lambda name: _with_autograd(references.find(name)))
    if name.startswith(("aten::", "npu::")):
        _register(name, _Key.PrivateUse1, kernel)
        return

    # One key above the device's, so that it also wins over an extension that is loaded later.
    def select(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        below = keys & torch._C._dispatch_keyset_full_after(_Key.BackendSelect)
        if below.highestPriorityTypeId() == _Key.PrivateUse1:
            return kernel(*args, **kwargs)
        return find_operator(name).redispatch(below, *args, **kwargs)

    _hide_from_dynamo(select)
    _register(name, _Key.BackendSelect, select, with_keyset=True)


@functools.cache
def _with_autograd(reference: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """The reference of a backward operator may well differentiate that of its forward one."""
    return reference and own_autograd()(reference)


def _hide_from_dynamo(function: Callable[..., Any]) -> None:
    """After a graph break, dynamo would try to compile a kernel and all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _register(name: str, key: Any, kernel: Callable[..., Any], with_keyset: bool = False) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        _library(name.partition("::")[0]).impl(name, key, kernel, with_keyset)


@functools.cache
def _library(namespace: str) -> Any:
    """The kernels stay for as long as this object does."""
    return torch._C._dispatch_library("IMPL", namespace, "", __file__, 0)

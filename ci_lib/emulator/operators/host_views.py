"""CPU views of device tensors, and the way back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ci_lib.emulator.operators import factories

__tracebackhide__ = True
_CPU = torch.device("cpu")


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for element in value:
            yield from tensors_in(element)


class HostViews:
    """The views of one call. Tensors that share a storage share it here too, so the CPU checks for overlap."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._storages: dict[int, Any] = {}
        self._written: dict[int, tuple[Any, Any]] = {}  # by the id of a device tensor: it, and the CPU's

    def to_host(self, value: Any, is_written: bool) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.to_host(element, is_written) for element in value]
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            return value
        if not is_written:
            return self._view(value)
        return self._written.setdefault(id(value), (value, self._view(value)))[1]

    def to_resizable(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.to_resizable(element) for element in value]
        self._written[id(value)] = (value, self._view(value).clone())
        return self._written[id(value)][1]

    def to_device(self, result: Any) -> Any:
        """Return the result with the device's tensors, once the written ones have their new shapes and values."""
        originals = {}
        for tensor, on_host in self._written.values():
            originals[id(on_host)] = tensor
            if on_host.shape != tensor.shape or on_host.data_ptr() != tensor.data_ptr():
                values = on_host.clone()  # it may be a view of what resize_ frees
                self._view(tensor.resize_(values.shape) if values.shape != tensor.shape else tensor).copy_(
                    values
                )
        return self._move(result, originals)

    def _move(self, result: Any, originals: dict[int, Any]) -> Any:
        if isinstance(result, (list, tuple)):
            return tuple([self._move(element, originals) for element in result])
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) in originals:
            return originals[id(result)]
        # As on a chip, a new result is contiguous, whatever the strides of the inputs.
        tensor = factories.empty(result.shape, dtype=result.dtype, device=self.device)
        self._view(tensor).copy_(result)
        return tensor

    def _view(self, tensor: Any) -> Any:
        if not tensor.numel():
            return factories.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
        view = factories.empty(0, dtype=tensor.dtype, device=_CPU)
        view.set_(self._storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.is_conj():
            view = view.conj()
        return view._neg_view() if tensor.is_neg() else view

    def _storage(self, tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        if not address or not size:
            raise RuntimeError(
                "The tensor has a non-zero number of elements, but its data is not allocated yet."
            )
        if address not in self._storages or self._storages[address].nbytes() < size:
            self._storages[address] = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
        return self._storages[address]

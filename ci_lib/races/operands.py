"""What one call of an operator has read and written, by its schema and its result."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from ci_lib.races.rules import spans
from ci_lib.races.rules.history import Access, Use

Operands = list[tuple[Any, bool]]  # each tensor, and whether it is written


class Signature:
    def __init__(self, torch: Any, operator: Any) -> None:
        schema = operator._schema
        self._tensor = torch.Tensor
        self.name = schema.name.partition("::")[2].replace("_local_scalar_dense", "item")
        self._names = [argument.name for argument in schema.arguments]
        self._written = {
            argument.name
            for argument in schema.arguments
            if argument.name == "out" or (argument.alias_info and argument.alias_info.is_write)
        }
        is_aten = operator.namespace == "aten"
        # These take only the shape and the device from their argument.
        self._reads = not (is_aten and (self.name.startswith("new_") or self.name.endswith("_like")))
        self._takes_indices = any(
            argument.name in ("index", "indices")
            and "Tensor" in str(argument.type)
            and not argument.alias_info
            for argument in schema.arguments
        )
        # The operators of torch.distributed are checked as calls.
        self.uses_memory = (
            self._aten_uses_memory(torch, operator) if is_aten else "c10d" not in operator.namespace
        )

    def _aten_uses_memory(self, torch: Any, operator: Any) -> bool:
        if (
            torch.Tag.inplace_view in operator.tags
            or self.name == "record_stream"
            or "empty" in self.name.split("_")
        ):
            return False
        gives_tensors = any("Tensor" in str(result.type) for result in operator._schema.returns)
        gives_values = torch.Tag.data_dependent_output in operator.tags or self.name == "is_nonzero"
        return bool(self._written) or gives_tensors or gives_values

    def operands(self, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Operands:
        found: Operands = []
        for name, value in (*zip(self._names, args), *kwargs.items()):
            is_written = name in self._written
            if is_written or self._reads:
                collect(self._tensor, value, is_written, found)
        if not args or result is not args[0]:
            collect(self._tensor, result, True, found)
        return found

    def indexed(self, args: Sequence[Any]) -> Any:
        """Return the tensor of which the operator uses only the elements that its indices name, if there is one."""
        return args[0] if self._takes_indices and args else None

    def is_view(self, args: Sequence[Any], result: Any) -> bool:
        """The schema cannot tell, since `reshape` may copy, and `_unsafe_view` does not."""
        given, made = _first(_first(args)), _first(result)
        are_tensors = isinstance(given, self._tensor) and isinstance(made, self._tensor)
        return are_tensors and not self._written and storage_of(made) is storage_of(given)


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, (list, tuple)) and value else value


def collect(tensor_class: type, value: Any, is_written: bool, found: Operands) -> None:
    if isinstance(value, tensor_class):
        found.append((value, is_written))
    elif isinstance(value, (list, tuple)):
        for element in value:
            collect(tensor_class, element, is_written, found)


def accesses(operands: Operands, use: Use, indexed: Any = None) -> list[Access]:
    """A tensor without plain memory of its own, such as a sparse one, is left out."""
    found = []
    for tensor, is_written in operands:
        try:
            start, size = tensor.data_ptr(), tensor.nbytes
            if not (start and size):
                continue
            if tensor.is_contiguous():
                span = spans.dense(start, size)
            else:
                span = spans.strided(start, tensor.element_size(), tensor.shape, tensor.stride())
            storage = weakref.ref(tensor.untyped_storage())
            found.append(Access(span, is_written, use, storage, tensor is indexed))
        except RuntimeError:
            continue
    return found


def storage_of(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return tensor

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
        schema, tags = operator._schema, operator.tags
        self._tensor = torch.Tensor
        self.name = schema.name.partition("::")[2].replace("_local_scalar_dense", "item")
        self._names = [argument.name for argument in schema.arguments]
        self._written = {
            argument.name
            for argument in schema.arguments
            if argument.name == "out" or (argument.alias_info and argument.alias_info.is_write)
        }
        is_aten = schema.name.startswith("aten::")
        # These take only the shape and the device from their argument.
        self._reads = not (is_aten and (self.name.startswith("new_") or self.name.endswith("_like")))
        gives_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        gives_values = torch.Tag.data_dependent_output in tags or self.name == "is_nonzero"
        # The operators of torch.distributed are checked as calls.
        self.uses_memory = (
            "c10d" not in operator.namespace
            if not is_aten
            else (
                bool(self._written or gives_tensors or gives_values)
                and torch.Tag.inplace_view not in tags
                and self.name != "record_stream"
                and "empty" not in self.name.split("_")
            )
        )

    def operands(self, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Operands:
        found: Operands = []
        for name, value in (*zip(self._names, args), *kwargs.items()):
            is_written = name in self._written
            if is_written or self._reads:
                collect(self._tensor, value, is_written, found)
        collect(self._tensor, result, True, found)
        return found

    def is_view(self, args: Sequence[Any], result: Any) -> bool:
        """The schema cannot tell, since `reshape` may copy, and `_unsafe_view` does not."""
        first = result[0] if isinstance(result, (list, tuple)) and result else result
        if self._written or not (
            args and isinstance(args[0], self._tensor) and isinstance(first, self._tensor)
        ):
            return False
        return storage_of(first) is storage_of(args[0])


def collect(tensor_class: type, value: Any, is_written: bool, found: Operands) -> None:
    if isinstance(value, tensor_class):
        found.append((value, is_written))
    elif isinstance(value, (list, tuple)):
        for element in value:
            collect(tensor_class, element, is_written, found)


def accesses(operands: Operands, use: Use) -> list[Access]:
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
            found.append(Access(span, is_written, use, weakref.ref(tensor.untyped_storage())))
        except RuntimeError:
            continue
    return found


def storage_of(tensor: Any) -> Any:
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return tensor

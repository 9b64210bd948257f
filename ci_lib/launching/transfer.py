"""Carries values between a test process and its ranks, in files. Tensors arrive on the CPU."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Iterable
from types import FunctionType
from typing import IO, Any

from ci_lib.launching.modules import MAIN_IN_RANK

_PROTOCOL = 5


class CannotSend(TypeError):
    pass


def write(value: object, path: str) -> list[str]:
    """Return the names of the modules that the value's functions and classes come from."""
    with open(path, "wb") as file:
        pickler = _Pickler(file)
        try:
            pickler.dump(value)
        except OSError:
            raise
        except Exception as error:
            raise CannotSend(str(error).rstrip(".")) from None
    return list(pickler.modules)


def read(path: str) -> Any:
    with open(path, "rb") as file:
        return _Unpickler(file).load()


def pack_each(values: Iterable[object]) -> list[bytes]:
    """Pickle the values one by one, and leave out those that cannot be."""
    packed = []
    for value in values:
        with contextlib.suppress(Exception):
            packed.append(pickle.dumps(value))
    return packed


def unpack_each(packed: Iterable[bytes]) -> list[Any]:
    values = []
    for data in packed:
        with contextlib.suppress(Exception):  # its class is in a module that this process cannot import
            values.append(pickle.loads(data))
    return values


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, _PROTOCOL)
        self.modules: dict[str, None] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)):
            if "<" in value.__qualname__:
                raise CannotSend(f"{value.__qualname__} is not defined at the top level of a module")
            self.modules[str(value.__module__)] = None
        elif isinstance(value, sys.modules["torch"].Tensor) and (copy := _for_travel(value)) is not value:
            return copy.__reduce_ex__(_PROTOCOL)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class("__main__" if module == MAIN_IN_RANK else module, name)


def _for_travel(tensor: Any) -> Any:
    """The receiver must not have to open a device. And a view must not bring all the memory that it looks at."""
    import torch  # not at the top: a rank imports it only once it has the test's `sys.path`

    if hasattr(tensor, "placements"):
        raise CannotSend("a DTensor has no meaning outside its ranks, so use its full_tensor() or to_local()")
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return _for_travel(tensor.clone())
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    is_part = is_dense and tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
    if tensor.device.type == "meta" or (tensor.device.type == "cpu" and not is_part):
        return tensor
    copy = tensor.detach().to("cpu", copy=True)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)

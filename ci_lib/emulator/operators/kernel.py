"""One call of an emulated operator."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Optional

import torch

from ci_lib.emulator import library
from ci_lib.emulator.gaps import not_emulated
from ci_lib.emulator.operators import deferral, randomness
from ci_lib.emulator.operators.binding import Binding, Uncovered
from ci_lib.emulator.operators.host_views import HostViews, tensors_in

__tracebackhide__ = True

# Each is called with (operator, args, kwargs, result) after the operator has run, with the device's tensors.
observers: list[Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]] = []

FindFormula = Callable[[str], Optional[Callable[..., Any]]]

_CPU_KERNELS = (
    "CPU",
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
# The arguments that torch or torch_npu reads on the host. Any other may be there only as a scalar.
_READ_ON_HOST = frozenset({"batch_sizes", "scalars", "actual_seq_qlen", "actual_seq_kvlen", "seed", "offset"})
# A call has passed these keys already, and the CPU's kernel must not meet them again.
_PASSED_KEYS = functools.reduce(
    lambda keys, name: keys.add(torch._C._dispatch_key_parse(name)),
    ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"),
    torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU),
)


@functools.cache
def find_operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


class Kernel:
    """Most operators are never called, so all that takes time waits for the first call."""

    def __init__(self, name: str, find_formula: FindFormula) -> None:
        self._name = name
        self._find_formula = find_formula

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_PASSED_KEYS):
            call = self._signature.name_arguments(args, kwargs)
            device = self._signature.common_device(call)
            if device.index == torch.npu.current_device():
                return self._run(call, device, args, kwargs)
            with torch.npu.device(device):
                return self._run(call, device, args, kwargs)

    @functools.cached_property
    def _signature(self) -> _Signature:
        return _Signature(self._name)

    def _run(self, call: dict[str, Any], device: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = deferral.NOT_QUEUED
        if not library.begin_operator(deferral.PATIENCE):
            signature = self._signature
            result = deferral.queue(
                signature.operator, call, signature.written, device, self._draw_and_compute
            )
        if result is deferral.NOT_QUEUED:
            result = self._draw_and_compute(call, HostViews(device), call.get("generator"))
        for observer in observers:
            observer(self._signature.operator, args, kwargs, result)
        return result

    def _draw_and_compute(self, call: dict[str, Any], views: HostViews, generator: Any) -> Any:
        with randomness.drawing_from(views.device, generator):
            try:
                return self._compute(call, views)
            except Uncovered as form:
                not_emulated(f"{self._gap_name} {form}".rstrip())

    @property
    def _gap_name(self) -> str:
        return self._name.removeprefix("npu::")

    def _compute(self, call: dict[str, Any], views: HostViews) -> Any:
        signature = self._signature
        on_host = {name: views.to_host(value, name in signature.written) for name, value in call.items()}
        formula = self._find_formula(self._name)
        run = signature.binding(formula).call if formula else signature.run_on_cpu
        if not signature.has_cpu_kernel:
            if not formula:
                raise Uncovered("")
            return views.to_device(run(on_host))
        try:
            result = run(on_host)
        except RuntimeError as refusal:
            if signature.outputs:  # a view cannot grow
                on_host.update({name: views.to_resizable(call[name]) for name in signature.outputs})
                with contextlib.suppress(RuntimeError):
                    return views.to_device(run(on_host))
            if isinstance(refusal, NotImplementedError) or _runs_with_usual_dtypes(run, on_host):
                # Chips take other dtypes than the CPU does, and only a chip can tell which.
                dtypes = {str(tensor.dtype).removeprefix("torch.") for tensor in tensors_in([*call.values()])}
                raise Uncovered(f"of {' and '.join(sorted(dtypes))}") from None
            raise
        return views.to_device(result)


def _runs_with_usual_dtypes(run: Callable[[dict[str, Any]], Any], on_host: dict[str, Any]) -> bool:
    if all(tensor.dtype == _usual_dtype(tensor) for tensor in tensors_in([*on_host.values()])):
        return False
    try:
        run({name: _with_usual_dtypes(value) for name, value in on_host.items()})
    except Exception:
        return False
    return True


def _usual_dtype(tensor: Any) -> Any:
    if tensor.is_floating_point():
        return torch.float32
    return torch.int64 if tensor.dtype == torch.int32 else tensor.dtype


def _with_usual_dtypes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_usual_dtypes(element) for element in value]
    return value.to(_usual_dtype(value), copy=True) if isinstance(value, torch.Tensor) else value


class _Signature:
    """What an operator's schema says about its calls."""

    def __init__(self, name: str) -> None:
        self.operator = find_operator(name)
        arguments = self.operator._schema.arguments
        self._names = [argument.name for argument in arguments]
        self._positional = [argument.name for argument in arguments if not argument.kwarg_only]
        self._tensors = [argument.name for argument in arguments if str(argument.type) == "Tensor"]
        indices = {argument.name for argument in arguments if str(argument.type) == "List[Optional[Tensor]]"}
        self._may_be_on_host = indices | _READ_ON_HOST
        self._is_random = torch.Tag.nondeterministic_seeded in self.operator.tags
        # Some of torch_npu's schemas do not mark their `out`.
        self.written = {
            a.name for a in arguments if a.name == "out" or (a.alias_info and a.alias_info.is_write)
        }
        self.outputs = self.written.difference(self._positional)
        self.has_cpu_kernel = any(
            torch._C._dispatch_has_kernel_for_dispatch_key(name, k) for k in _CPU_KERNELS
        )
        self.binding = functools.cache(functools.partial(Binding, self.operator._schema))

    def name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self._positional, args)), **kwargs}

    def common_device(self, call: dict[str, Any]) -> Any:
        devices = []
        for name, value in call.items():
            for tensor in tensors_in(value):
                if tensor.is_cpu and name not in self.written:
                    if tensor.dim() == 0 or name in self._may_be_on_host:
                        continue
                if tensor.device not in devices:
                    devices.append(tensor.device)
                if len(devices) > 1:
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two devices, "
                        f"{devices[0]} and {devices[1]}! (when checking argument {name} of {self.operator})"
                    )
        if not devices or devices[0].type != "npu":
            raise RuntimeError(
                "Expected all tensors to be on the same device. Expected NPU tensor, but found one on the cpu. "
                f"(when checking the arguments of {self.operator})"
            )
        return devices[0]

    def run_on_cpu(self, call: dict[str, Any]) -> Any:
        operator = self.operator
        if any(isinstance(call[name], (int, float, complex)) for name in self._tensors):
            operator = (
                operator.overloadpacket
            )  # a number that torch had wrapped, and that we cannot wrap again
        if "generator" in self._names:
            return operator(**{**call, "generator": randomness.next_generator()})
        if self._is_random:
            with randomness.as_default_generator():
                return operator(**call)
        return operator(**call)

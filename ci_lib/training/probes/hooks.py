"""Torch's global hooks around every optimizer's step and every module's call.

A *step* ends when an optimizer is about to step a parameter for the second time. So several optimizers over
parts of a model make one step together, and so do a wrapping optimizer and the one inside it.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from ci_lib.debugging import places
from ci_lib.model.text import headline
from ci_lib.training.probes import perturbation, sketches
from ci_lib.training.probes.activations import Activations, unseen
from ci_lib.training.probes.names import Model, Naming, Part, find_models, name_tensors
from ci_lib.training.probes.perturbation import is_compiling
from ci_lib.training.rules.records import AFTER, BEFORE, GRADIENT, Incomparable, Piece
from ci_lib.training.traces import TraceWriter


class Hooks:
    def __init__(self, writer: TraceWriter, perturbation: int) -> None:
        self._writer, self._perturbation = writer, perturbation
        self._activations = Activations()
        self._models: list[Model] = []
        self._namings: weakref.WeakKeyDictionary[Any, Naming] = weakref.WeakKeyDictionary()
        self._step = 1
        self._precision = 0.0  # of the shortest type that the gradients have passed through
        self._stepped: set[str] = set()  # the names, in this step so far
        self._read: set[str] = set()  # before the step
        self._has_run: set[int] = set()  # the modules, by id
        self._pieces: dict[str, list[Piece]] = {}  # these two wait until the optimizer has stepped
        self._facts: dict[str, Any] = {}
        self._on_closure = _never_compiled(self._begin)
        # The compiler asks this only to warn the user of global hooks, and ours are not the user's.
        self._has_hooks = vars(modules).get("_has_any_global_hook")
        vars(modules)["_has_any_global_hook"] = lambda: False
        self._handles = [
            optimizers.register_optimizer_step_pre_hook(_never_compiled(self._before_step)),
            optimizers.register_optimizer_step_post_hook(_never_compiled(self._after_step)),
            modules.register_module_forward_pre_hook(self._before_call),
            modules.register_module_forward_hook(self._after_call),
        ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
            vars(modules)["_has_any_global_hook"] = self._has_hooks
        self._activations, self._models = Activations(), []
        self._namings.clear()

    # Modules. The compiler traces these hooks, and must find nothing but the perturbation in them.

    def _before_call(self, module: Any, inputs: Any) -> None:
        if not is_compiling():
            with unseen(), contextlib.suppress(Exception):  # no verdict depends on it
                self._activations.add(module, "input", inputs)

    def _after_call(self, module: Any, _inputs: Any, output: Any) -> Any:
        if self._perturbation and _has_parameters(module):
            output = perturbation.changed_output(output, self._perturbation)
        if not is_compiling():
            with unseen(), contextlib.suppress(Exception):  # no verdict depends on it
                self._activations.add(module, "output", output)
        return output

    # Optimizers

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(args[1], optimizer), *args[2:]), kwargs
        return self._begin(optimizer)

    def _watched(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        """The gradients exist only when the closure has run. Its first run is the one at the old parameters."""
        waiting = [optimizer]

        @functools.wraps(closure)
        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if waiting:
                self._on_closure(waiting.pop())
            return loss

        return watched

    def _begin(self, optimizer: Any) -> None:
        """A wrapper may yet reduce or scale the gradients, so those that the innermost optimizer gets count."""
        with self._recording():
            if _is_skipped(optimizer):
                return
            naming = self._naming(optimizer)
            if any(part.names[0] in self._stepped for parts in naming.parts for part in parts):
                self._step += 1
                self._stepped, self._read, self._has_run = set(), set(), set()
            self._has_run.update(self._activations.modules)
            stepped = self._in_use(naming)
            self._precision = self._activations.precision() or self._precision
            for tensor in naming.tensors if self._perturbation else ():
                if tensor.grad is not None:
                    perturbation.change_gradient(tensor.grad, self._perturbation, self._precision)
            self._pieces.setdefault(BEFORE, []).extend(self._parameters_in_use(naming, stepped))
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            self._pieces[GRADIENT] = _sketch([(part, part.tensor.grad) for part in stepped], scale)
            names = {key: name for model in naming.models for key, name in model.module_names.items()}
            inside = {key for model in naming.models for key in model.paths}
            self._facts.setdefault("activations", []).extend(self._activations.take(names, inside))
            self._facts.setdefault("place", _place())
            self._facts.update(
                settings=_settings(optimizer, naming),
                devices=sorted({part.tensor.device.type for part in stepped}),
                may_reduce=not type(optimizer).__module__.startswith("torch."),
            )

    def _after_step(self, optimizer: Any, _args: Any, _kwargs: Any) -> None:
        with self._recording():
            if _is_skipped(optimizer):
                return
            naming = self._naming(optimizer)
            self._stepped.update(part.names[0] for parts in naming.parts for part in parts)
            self._pieces[AFTER] = _sketch([(part, part.tensor) for part in self._in_use(naming)])
        self._writer.write(self._step, self._pieces, self._facts)
        self._pieces, self._facts = {}, {}

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """A fault of ours must not reach the test, which might catch it, or leave its peers waiting."""
        try:
            with unseen(), torch.no_grad():
                yield
        except Incomparable as error:
            self._facts["problem"] = str(error)
        except Exception as error:
            self._facts["problem"] = headline(f"ci-lib could not read its tensors: {error!r}")

    def _naming(self, optimizer: Any) -> Naming:
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        known = self._namings.get(optimizer)
        if known and list(map(id, known.tensors)) == list(map(id, tensors)):
            return known
        if not all(any(id(tensor) in model.tensors for model in self._models) for tensor in tensors):
            self._models = find_models(self._activations.modules.values())
        naming = self._namings[optimizer] = name_tensors(tensors, self._models)
        # Other models may be garbage by now, and their memory is the test's.
        self._models = [model for model in self._models if model in naming.models]
        return naming

    def _in_use(self, naming: Naming) -> list[Part]:
        """A pipeline's rank may build the whole model, and run only its own stage."""
        return [
            part
            for parts in naming.parts
            for part in parts
            if part.tensor.grad is not None
            or (part.tensor.requires_grad and (part.names[0] in self._read or self._has_used(part)))
        ]

    def _has_used(self, part: Part) -> bool:
        return any(id(module) in self._has_run for module in part.modules)

    def _parameters_in_use(self, naming: Naming, stepped: Sequence[Part]) -> list[Piece]:
        """Read the model's own parameters, also those that another rank steps and should have sent."""
        names, known = {part.names[0] for part in stepped}, {part.names[0] for part in naming.known}
        parts = [part for part in naming.known if part.names[0] in names or self._has_used(part)]
        parts += (part for part in stepped if part.names[0] not in known)
        parts = [part for part in parts if part.names[0] not in self._read]
        self._read.update(part.names[0] for part in parts)
        return _sketch([(part, part.tensor) for part in parts])


def _has_parameters(module: Any) -> bool:
    """Such a module computes sums. Others may give exact values, such as a probability of 1."""
    if any(parameter is not None for parameter in module._parameters.values()):
        return True
    # The first FSDP lends a module its parameters as plain attributes.
    return not module._modules and isinstance(getattr(module, "weight", None), torch.Tensor)


def _never_compiled(method: Callable[..., Any]) -> Any:
    """A test may compile its optimizer's step. Torch keeps a note on the function, and a method takes none."""
    return torch._disable_dynamo(functools.wraps(method)(lambda *args: method(*args)))


def _sketch(tensors: Sequence[tuple[Part, Any]], scale: Any = None) -> list[Piece]:
    held = []
    for part, tensor in tensors:
        values, region = part.view(part.tensor if tensor is None else tensor)
        if region.elements:
            held.append((part.names, None if tensor is None else values, region))
    return sketches.pieces(held, float(scale) if isinstance(scale, torch.Tensor) else 1.0)


def _is_skipped(optimizer: Any) -> bool:
    """After an overflow, a GradScaler calls a fused optimizer, which then does nothing. Others it does not call."""
    found = getattr(optimizer, "found_inf", None)
    return isinstance(found, torch.Tensor) and bool(found.item())


def _settings(optimizer: Any, naming: Naming) -> list[tuple[list[str], dict[str, Any]]]:
    names = {
        id(tensor): [part.names[0] for part in parts] for tensor, parts in zip(naming.tensors, naming.parts)
    }
    return [
        (
            [name for tensor in group["params"] for name in names[id(tensor)]],
            {
                str(key): plain
                for key, value in group.items()
                if key != "params" and (plain := _plain(value)) is not None
            },
        )
        for group in optimizer.param_groups
    ]


def _plain(value: Any) -> Any:
    """Return a switch, a number or a list of numbers, and nothing for any other value."""
    if isinstance(value, (tuple, list)):
        numbers = [_plain(item) for item in value]
        return numbers if all(isinstance(number, float) for number in numbers) else None
    if isinstance(value, bool):
        return value
    if isinstance(value, torch.Tensor):
        return float(value) if type(value) is torch.Tensor and value.numel() == 1 else None
    return float(value) if hasattr(value, "__float__") and not getattr(value, "shape", ()) else None


def _place() -> str:
    file, line, _ = places.of_call(sys._getframe())
    return f"{file}:{line}" if file else ""

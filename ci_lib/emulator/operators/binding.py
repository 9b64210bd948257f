"""Passes a call's arguments to a formula. An argument that the formula does not take must have its default."""

from __future__ import annotations

import inspect
from typing import Any, Callable


class Uncovered(Exception):
    """A formula does not cover this form of a call. The text follows the operator's name, as in "with sink"."""


class Binding:
    """A parameter gets the argument of its name. Failing that, one with no default gets the one at its place."""

    def __init__(self, schema: Any, formula: Callable[..., Any]) -> None:
        self._formula = formula
        self._result_count = len(schema.returns)
        self._defaults = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
        names = [argument.name for argument in schema.arguments]
        positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
        self._by_place: list[str] = []
        self._by_name: dict[str, str] = {}
        for place, parameter in enumerate(_parameters(formula)):
            taken = {*self._by_place, *self._by_name.values()}
            if parameter.kind is parameter.VAR_POSITIONAL:
                self._by_place = [*self._by_place, *self._by_name.values(), *positional[place:]]
                self._by_name = {}
            elif parameter.kind is parameter.VAR_KEYWORD:
                self._by_name.update({name: name for name in names if name not in taken})
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                self._by_place += names[place : place + 1]
            elif parameter.name in names:
                self._by_name[parameter.name] = parameter.name
            elif parameter.default is parameter.empty and place < len(names):
                self._by_name[parameter.name] = names[place]
        self._left_out = set(names).difference(self._by_place, self._by_name.values())

    def call(self, given: dict[str, Any]) -> Any:
        for name, value in given.items():
            if name in self._left_out and not self._is_default(name, value):
                raise Uncovered(f"with {name}")
        values = {**self._defaults, **given}
        result = self._formula(
            *(values[name] for name in self._by_place),
            **{parameter: values[name] for parameter, name in self._by_name.items()},
        )
        # Later releases of torch_npu have added results at the end.
        return result[: self._result_count] if self._result_count > 1 else result

    def _is_default(self, name: str, value: Any) -> bool:
        if name not in self._defaults:
            return False
        default = self._defaults[name]
        if default is None:
            return value is None or (isinstance(value, list) and not value)
        return bool(value == default)


def _parameters(formula: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(formula).parameters.values())
    except ValueError:  # one of torch's own functions
        return _parameters(lambda *args, **kwargs: None)

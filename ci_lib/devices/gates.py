"""Gates: what a test or a suite needs, and why a machine or a cell does not give it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ci_lib.devices import families, names
from ci_lib.devices.ascend.cann import KNOWN_MODULES
from ci_lib.devices.families import BACKENDS, device_backend
from ci_lib.model.batches import Case
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.gates import Gate
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.hardware.versions import (
    COMPONENTS,
    agrees,
    cann_module,
    check_range,
    is_cann,
    is_version,
    satisfies,
)
from ci_lib.model.nodes import per_node
from ci_lib.model.suite import Cell, Suite
from ci_lib.model.text import counted

KEYS = ("device", "devices", "backend", *COMPONENTS, "cann_modules")


class GateError(UsageError):
    """A malformed gate. `key` is the key at fault, so that the caller can point at its line."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def parse_gate(mapping: Mapping[str, object]) -> Gate:
    """Read a `requires`, from a marker, a suite or an override alike."""
    versions = {}
    for key, value in mapping.items():
        if key not in KEYS:
            raise GateError(key, f"Unknown gate {key!r}. {suggest(str(key), KEYS)}")
        if key in COMPONENTS:
            versions[key] = _range(key, key, value)
        elif key == "cann_modules":
            versions.update(_module_ranges(value))
    backends = _names(mapping, "backend")
    for backend in backends:
        if backend not in BACKENDS:
            raise GateError("backend", f"Unknown backend {backend!r}. {suggest(backend, BACKENDS)}")
    devices = _count(mapping["devices"]) if "devices" in mapping else 0
    return Gate(_names(mapping, "device"), devices, backends, versions)


def refusal(gate: Gate, machine: Machine) -> str | None:
    """Return why the gate is shut on this machine, or None. Busy and unhealthy chips count as installed."""
    unmet = []
    # A lease may hand out any of the chips, so each must match.
    if gate.device and not _all_match(gate.device, machine):
        unmet.append(f"device {_either(gate.device)}, found {_devices_found(machine)}")
    if machine.uses_devices and len(machine.devices) < gate.devices:
        unmet.append(f"{counted(gate.devices, 'device')}, found {len(machine.devices)}")
    if gate.backend and machine.backend not in map(device_backend, gate.backend):
        unmet.append(f"backend {_either(gate.backend)}, found {machine.backend}")
    for component, wanted in gate.versions.items():
        if not satisfies(component, machine.versions.get(component, ""), wanted):
            unmet.append(f"{component} {wanted}, found {_version_found(component, machine)}")
    return _reason(unmet)


def skip_reason(case: Case, machine: Machine) -> str | None:
    if case.disabled is not None:
        return f"disabled: {case.disabled}"
    gates = (*case.gates, Gate(devices=case.devices or 0))
    return next(filter(None, (refusal(gate, machine) for gate in gates)), None)


def cell_refusal(gate: Gate, axes: Mapping[str, str], devices: int | None = None) -> str | None:
    """Return why the gate is shut in a cell with that many devices. What is not stated leaves it open."""
    unmet = []
    device = axes.get("device")
    owners = families.owners(device)
    backends = tuple(dict.fromkeys(family.backend for family in owners))
    if device and gate.device and not any(names.overlap(device, wanted) for wanted in gate.device):
        unmet.append(f"device {_either(gate.device)}, the cell has {device}")
    if devices is not None and families.CPU not in owners and devices < gate.devices:
        unmet.append(f"{counted(gate.devices, 'device')}, the cell has {devices}")
    if backends and gate.backend and set(backends).isdisjoint(map(device_backend, gate.backend)):
        unmet.append(f"backend {_either(gate.backend)}, the cell has {_either(backends)} ({device})")
    for component, wanted in gate.versions.items():
        if component in axes and not satisfies(component, axes[component], wanted):
            unmet.append(f"{component} {wanted}, the cell has {axes[component]}")
    return _reason(unmet)


def without_hardware(gate: Gate) -> Gate:
    """Return what is left of a suite's gate when it runs on its fallback."""
    return Gate(versions={name: gate.versions[name] for name in ("python", "torch") if name in gate.versions})


def doubts(gate: Gate) -> list[str]:
    """Return warnings about names that are probably slips, since they would shut the gate everywhere."""
    warnings = list(filter(None, map(names.doubt, gate.device)))
    for component in gate.versions:
        module = component.partition(".")[2]
        if is_cann(component) and module and module not in KNOWN_MODULES:
            warnings.append(f"No known CANN module is named {module!r}. {suggest(module, KNOWN_MODULES)}")
    return warnings


def unfitness(suite: Suite, cell: Cell | None, machine: Machine, in_image: bool = False) -> str | None:
    """Return why this machine cannot run the suite in this cell at all. An image brings its own versions."""
    axes = (
        {axis: value for axis, value in cell.axes.items() if axis == "device" or not in_image} if cell else {}
    )
    if cell and (claims := false_claims(axes, machine)):
        return f"this is not cell {cell.id}: {'; '.join(claims)}"
    if machine.uses_devices and not machine.devices:
        return f"backend {machine.backend} needs devices, and there are none here"
    wanted = per_node(max(suite.ranks or 0, suite.requires.devices), suite.nodes)
    if cell and machine.uses_devices and wanted > len(machine.devices):
        return (
            f"cell {cell.id} needs {counted(wanted, 'device')} for {suite.name}, found {len(machine.devices)}"
        )
    return None


def false_claims(axes: Mapping[str, str], machine: Machine) -> list[str]:
    """Return each way in which the machine is not the cell that these axes name."""
    claims = []
    if "device" in axes and not _all_match((axes["device"],), machine):
        claims.append(f"the cell says device {axes['device']}, found {_devices_found(machine)}")
    for component in COMPONENTS:
        if component in axes and not agrees(component, axes[component], machine.versions.get(component, "")):
            found = _version_found(component, machine)
            claims.append(f"the cell says {component} {axes[component]}, found {found}")
    return claims


def _names(mapping: Mapping[str, object], key: str) -> tuple[str, ...]:
    if key not in mapping:
        return ()
    value = mapping[key]
    names = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise GateError(key, f"The {key} gate takes a name or a list of names, not {value!r}.")
    return tuple(str(name).strip() for name in names)


def _count(value: object) -> int:
    if not str(value).isdecimal() or int(str(value)) < 1:
        raise GateError(
            "devices",
            f"The devices gate takes a count of 1 or more, not {value!r}. For names, use `device`.",
        )
    return int(str(value))


def _module_ranges(value: object) -> Iterator[tuple[str, str]]:
    if not isinstance(value, Mapping):
        raise GateError(
            "cann_modules",
            f'The cann_modules gate maps modules to ranges, like {{"runtime": ">=8.5.0"}}, not {value!r}.',
        )
    for name, wanted in value.items():
        component = cann_module(str(name))
        yield component, _range("cann_modules", component, wanted)


def _range(key: str, component: str, value: object) -> str:
    if not isinstance(value, str):
        raise GateError(
            key,
            f"The {component} gate takes text, not {value!r}. "
            'Put the version in quotes, like ">=2.10": as a number, 2.10 is 2.1.',
        )
    try:
        check_range(component, value)
    except UsageError as error:
        raise GateError(key, str(error)) from None
    return str(value).strip()


def _device_names(machine: Machine) -> list[str]:
    if not machine.uses_devices:
        return [names.CPU]
    return sorted({device.name for device in machine.devices})


def _all_match(patterns: tuple[str, ...], machine: Machine) -> bool:
    found = _device_names(machine)
    return bool(found) and all(any(names.matches(pattern, name) for pattern in patterns) for name in found)


def _devices_found(machine: Machine) -> str:
    found = _device_names(machine)
    remarks = (family.remark_on(name) for name in found for family in families.owners(name))
    remark = next(filter(None, remarks), "")
    return (" and ".join(found) or "none") + (f" ({remark})" if remark else "")


def _version_found(component: str, machine: Machine) -> str:
    found = machine.versions.get(component)
    if not found:
        return "none"
    return found if is_version(component, found) else f"{found!r}, which is not a version"


def _either(names: tuple[str, ...]) -> str:
    return " or ".join(names)


def _reason(unmet: list[str]) -> str | None:
    return "; ".join(f"needs {text}" for text in unmet) or None

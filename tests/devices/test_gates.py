import pytest

from ci_lib.devices.gates import (
    GateError,
    cell_refusal,
    doubts,
    false_claims,
    parse_gate,
    refusal,
    without_hardware,
)
from ci_lib.model.codec import Codec
from ci_lib.model.gates import Gate
from ci_lib.model.hardware.devices import Device, Machine

CPU = Machine("gloo", versions={"python": "3.11.7", "torch": "2.10.0+cpu"}, uses_devices=False)
A2 = Machine(
    "hccl",
    (Device(0, "Ascend910B3", busy=True), Device(1, "Ascend910B3", healthy=False)),
    {**CPU.versions, "torch_npu": "2.10.0.post2", "cann": "8.3.RC1", "cann.ops_nn": "8.3.RC1"},
)
EVERYTHING = {
    "device": ["A3", "Ascend910B"],
    "devices": 2,
    "backend": "hccl",
    "python": "3.11",
    "torch": ">=2.3.1",
    "torch_npu": "==2.10.*",
    "cann": ">=8.3.rc1,<9",
    "cann_modules": {"OPS-NN": ">=8.3"},
}


def test_a_gate_that_uses_every_key():
    gate = parse_gate(EVERYTHING)
    assert refusal(gate, A2) is None
    assert doubts(gate) == []
    assert Codec(Gate).decode(Codec(Gate).encode(gate)) == gate
    assert without_hardware(gate) == parse_gate({"python": "3.11", "torch": ">=2.3.1"})


def test_an_empty_gate_is_open():
    assert parse_gate({}) == Gate()
    assert refusal(Gate(), Machine("hccl")) is None


@pytest.mark.parametrize(
    ("key", "value", "says"),
    [
        ("devise", "A2", "Did you mean 'device'?"),
        ("backend", ["hcl"], "Did you mean 'hccl'?"),
        ("torch", 2.10, "in quotes"),
        ("cann", "latest", "not a range"),
        ("device", [], "a name or a list"),
        ("device", 910, "a name or a list"),
        ("devices", "A2", "use `device`"),
        ("devices", True, "a count"),
        ("devices", 0, "a count"),
        ("cann_modules", "hccl", "maps modules to ranges"),
        ("cann_modules", {"hccl": 8.5}, "in quotes"),
    ],
)
def test_a_malformed_gate_names_its_key_and_the_remedy(key, value, says):
    with pytest.raises(GateError) as caught:
        parse_gate({"python": "3.11", key: value})
    assert caught.value.key == key
    assert says in str(caught.value)


@pytest.mark.parametrize(
    ("wanted", "machine", "reason"),
    [
        ({"device": ["A3", "Ascend950"]}, A2, "needs device A3 or Ascend950, found Ascend910B3"),
        ({"device": "Ascend910B"}, CPU, "needs device Ascend910B, found cpu"),
        ({"device": "A2"}, Machine("hccl"), "needs device A2, found none"),
        ({"device": "cpu", "devices": 64}, CPU, None),
        ({"devices": 4}, A2, "needs 4 devices, found 2"),
        (
            {"backend": "hccl", "cann": ">=8"},
            CPU,
            "needs backend hccl, found gloo; needs cann >=8, found none",
        ),
        ({"torch": ">=99.1"}, CPU, "needs torch >=99.1, found 2.10.0+cpu"),
        ({"cann_modules": {"hccl": ">=8.5.0"}}, A2, "needs cann.hccl >=8.5.0, found none"),
    ],
)
def test_a_refusal_says_what_was_wanted_and_found(wanted, machine, reason):
    assert refusal(parse_gate(wanted), machine) == reason


def test_every_chip_must_match():
    mixed = Machine("hccl", (Device(0, "Ascend910B3"), Device(1, "Ascend910B4")))
    assert refusal(Gate(device=("Ascend910B3",)), mixed).endswith("found Ascend910B3 and Ascend910B4")


def test_a_short_name_passes_family_gates_and_is_explained_in_others():
    machine = Machine("hccl", (Device(0, "Ascend910"),))
    assert refusal(Gate(device=("A3",)), machine) is None
    assert "did not give the full name" in refusal(Gate(device=("Ascend910_9391",)), machine)


@pytest.mark.parametrize(
    ("wanted", "axes", "devices", "reason"),
    [
        (EVERYTHING, {}, None, None),
        ({"device": "Ascend910B3"}, {"device": "A2"}, None, None),
        ({"device": "*H100*"}, {"device": "NVIDIA H100 PCIe"}, None, None),
        ({"device": "A3"}, {"device": "Ascend910B3"}, None, "needs device A3, the cell has Ascend910B3"),
        ({"devices": 16}, {"device": "A2"}, 8, "needs 16 devices, the cell has 8"),
        ({"devices": 16}, {"device": "cpu"}, 0, None),
        ({"backend": "hccl"}, {"device": "cpu"}, None, "needs backend hccl, the cell has gloo (cpu)"),
        ({"torch": ">=2.10"}, {"torch": "2.1"}, None, "needs torch >=2.10, the cell has 2.1"),
        ({"python": ">=3.11.4"}, {"python": "3.11"}, None, None),
    ],
)
def test_planning(wanted, axes, devices, reason):
    assert cell_refusal(parse_gate(wanted), axes, devices) == reason


def test_doubts():
    device, module = doubts(parse_gate({"device": ["A2", "Ascend910C"], "cann_modules": {"hcl": "9"}}))
    assert "'Ascend910C'" in device
    assert "Did you mean 'hccl'?" in module


def test_a_cell_is_what_it_claims():
    axes = {"device": "Ascend910B3", "cann": "8.3.RC1", "torch": "2.10", "python": "3.11", "own_axis": "x"}
    assert false_claims(axes, A2) == []
    assert false_claims(axes, CPU) == [
        "the cell says device Ascend910B3, found cpu",
        "the cell says cann 8.3.RC1, found none",
    ]
    assert false_claims({"device": "cpu"}, CPU) == []
    assert false_claims({"device": "cpu", "torch_npu": "2.10.0"}, A2) == [
        "the cell says device cpu, found Ascend910B3",
        "the cell says torch_npu 2.10.0, found 2.10.0.post2",
    ]

import json
import os
from pathlib import Path

import pytest

from ci_lib.devices.ascend import npu_smi
from ci_lib.devices.ascend.family import Ascend
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.hardware.devices import Device

SHARED = os.environ.get("CI_LIB_SHARED")
SAMPLES = Path(__file__).with_name("npu_smi_samples")  # written for these tests, in each product's layout

INFO = """\
DrvMngGetConsoleLogLevel failed. (ret=4)
+------------------------------------------------+
| npu-smi 24.1.0    Version: 24.1.0              |
| NPU   Name  | Health       | Power(W)          |
| Chip        | Bus-Id       | HBM-Usage(MB)     |
+=============+==============+===================+
| 4     910B2 | OK           | 91.0              |
| 0           | 0000:81:00.0 | 59719/ 65536      |
| 6     910B2 | Warning      | 88.1              |
| 0           | 0000:41:00.0 | 3300 / 65536      |
+=============+==============+===================+
| NPU   Chip  | Process id   | Process name      |
| 4     0     | 77           | a|b               |
| 4     0     | 78           |                   |
| No running processes found in NPU 6            |
"""


def test_info():
    assert npu_smi.driver_version(INFO) == "24.1.0"
    assert npu_smi.parse_info(INFO) == (
        npu_smi.Chip(4, 0, "910B2", "OK", pids=(77, 78), megabytes=59719),
        npu_smi.Chip(6, 0, "910B2", "Warning", pids=(), megabytes=3300),
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Segmentation fault",
        INFO[: INFO.index("| 4 ")],
        INFO[: INFO.index("| 0 ")],
        INFO[: INFO.index("0000:41")],
        INFO.replace("| 6     910B2", "| 4     910B2"),
        INFO.replace("| 6     910B2", "| ?     910B2"),
        INFO.replace("| Warning ", "| \ufffd\ufffd "),
        INFO.replace("| 77 ", "| ?? "),
        "\n".join(line for line in INFO.splitlines() if "0000:" not in line),
    ],
    ids=range(10),
)
def test_damaged_output_is_refused(text):
    with pytest.raises(ValueError, match=r"table|row|twice"):
        npu_smi.parse_info(text)


def test_mapping_leaves_out_rows_with_no_logical_id():
    a3 = "\tNPU ID  Chip ID  Chip Logic ID  Chip Phy-ID  Chip Name\n"
    a3 += "\t6  1  0  13  Ascend910\n\t6  2  -  -  Mcu\n"
    assert npu_smi.parse_mapping(a3) == (npu_smi.Chip(6, 1, "Ascend910", logical_id=0, physical_id=13),)
    a950 = "NPU ID  Slot ID  Chip ID  Chip Phy-ID  Chip Name\n"
    a950 += "-1  0  0  0  Ascend950PR\n0  1  0  1  Ascend950PR\n"
    assert [(chip.logical_id, chip.physical_id) for chip in npu_smi.parse_mapping(a950)] == [(0, 1)]


def test_board():
    assert npu_smi.parse_board("\tChip Type : Ascend\n\tChip Name : 910B3\n") == "Ascend910B3"
    assert npu_smi.parse_board("\tNPU Name : 9391\n\tChip Name : Ascend910\n") == "Ascend910_9391"
    with pytest.raises(ValueError, match="no chip"):
        npu_smi.parse_board("\tBoard ID : 0x1\n")


def test_names_are_spelled_as_torch_npu_spells_them():
    names = map(npu_smi.torch_name, ["910B4-1", "Ascend 910A", "A2G3", "I2", "910C1"])
    assert list(names) == ["Ascend910B4-1", "Ascend910A", "Ascend910B3", "Ascend310P", "Ascend910"]


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("a2-wide", [(0, 2, "Ascend910B4-1", "OK", True), (1, 5, "Ascend910B4-1", "Critical", False)]),
        ("a3-in-container", [(0, 10, "Ascend910", "OK", False), (1, 11, "Ascend910", "OK", True)]),
        ("310p-duo", [(0, 0, "Ascend310P3", "OK", False), (1, 1, "Ascend310P3", "Warning", True)]),
        ("310p-virtual", [(0, 0, "Ascend310Pvir02", "OK", False)]),
        ("950", [(0, 0, "Ascend950PR", "OK", False), (1, 1, "Ascend950PR", "OK", True)]),
    ],
)
def test_each_products_table(script, tmp_path, sample, expected):
    script("npu-smi", f"[ \"$*\" = info ] && cat '{SAMPLES / sample}.txt'")
    devices = Ascend(tmp_path).devices()
    assert [(d.id, d.number, d.name, d.health, d.busy) for d in devices] == expected


def test_a_virtual_npu_joins_no_group():
    ascend, virtual, whole = Ascend(), Device(0, "Ascend310Pvir02"), Device(0, "Ascend310P3")
    assert (ascend.can_join(virtual, 2), ascend.can_join(whole, 2)) == (False, True)
    assert ("HCCL does not work" in ascend.limitation_of(virtual), ascend.limitation_of(whole)) == (True, "")


@pytest.mark.skipif(not SHARED, reason="the captures from real hosts need CI_LIB_SHARED")
def test_real_captures(script, tmp_path):
    folder = Path(SHARED, "data/npu-smi")
    captures = json.loads((folder / "expected.json").read_text())
    assert set(captures) == {path.name for path in folder.glob("*.txt")}
    for name, capture in captures.items():
        text, expected = (folder / name).read_text(), capture["devices"]
        is_mapping = capture["command"].endswith("-m")
        chips = npu_smi.parse_mapping(text) if is_mapping else npu_smi.parse_info(text)
        assert npu_smi.driver_version(text) == capture["driver_version"]
        assert [
            (c.card, c.number or 0, c.physical_id, c.name, c.health, None if c.pids is None else list(c.pids))
            for c in chips
        ] == [(d["npu_id"], d["chip_id"], d["phy_id"], d["name"], d["health"], d["pids"]) for d in expected]
        if is_mapping:
            assert [chip.logical_id for chip in chips] == [d["logical_id"] for d in expected]
            continue
        script("npu-smi", f"cat '{folder / name}'")
        assert [(d.id, d.name, d.healthy, d.busy) for d in Ascend(tmp_path).devices()] == [
            (
                d["logical_id"],
                "Ascend" + d["name"].removeprefix("Ascend"),
                d["health"] == "OK",
                bool(d["busy"]),
            )
            for d in expected
        ]


@pytest.mark.skipif(not SHARED, reason="the captures from real hosts need CI_LIB_SHARED")
def test_captures_that_were_once_misread(script, tmp_path):
    def devices(name):
        script("npu-smi", f"cat '{Path(SHARED, 'data/npu-smi-misread', name)}'")
        return Ascend(tmp_path).devices()

    a3 = devices("a3-named-910C1.txt")
    assert [(Ascend().matches("A3", d.name), d.number, d.busy) for d in a3] == [
        (True, 0, True),
        (True, 1, True),
    ]
    assert [(d.name, d.busy) for d in devices("310P3-half-full-no-process.txt")] == [("Ascend310P3", True)]
    with pytest.raises(InfrastructureError, match="-8005: Another container holds the chip"):
        devices("error-8005.txt")

import pytest

from ci_lib.devices.ascend.error_codes import explain


@pytest.mark.parametrize(
    ("text", "code", "infrastructure"),
    [
        ("c10_npu::SetDevice(device), error code is 507033\n[ERROR] ERR00100 PTA", "507033", True),
        ("synchronize stream failed, error code:507018.", "507018", False),
        ("copy failed, runtime result = 507899[FUNC:ReportCallError]", "507899", True),
        ("EJ0001: [PID: 42] no helper", "EJ0001", True),
        ("EZ1001[PID: 42] bad shape", "EZ1001", False),
        ("Communication_Error_Bind_IP_Port(EI0019): taken", "EI0019", True),
        ("the device is used. ret is -8020", "-8020", True),
        ("error code is 9\nEZ9999: unknown\nEI0002: waited\nEJ0002: link", "EI0002", False),
    ],
)
def test_the_first_known_code_is_explained_in_a_line(text, code, infrastructure):
    explanation = explain(text)
    assert explanation.line.startswith(f"Ascend error {code}: ")
    assert "\n" not in explanation.line
    assert explanation.infrastructure is infrastructure


@pytest.mark.parametrize(
    "text",
    [
        "assert 507033 == 507899",
        "PID:507033, tensor([207004.5, -8020])",
        "ret = 507033",
        "error code is 5070331",
        "error code is 507033.5",
        "1.5E30003: too large",
        "checksum AE39004: ok",
        "logs/EJ0001:12",
    ],
)
def test_ordinary_numbers_are_not_codes(text):
    assert explain(text) is None

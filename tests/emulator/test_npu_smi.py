"""The emulated npu-smi, as the parsers for the real one read it."""

import pytest

from ci_lib.devices.ascend import npu_smi as parsers
from ci_lib.emulator import npu_smi


@pytest.fixture(params=npu_smi.NAMES)
def name(request, monkeypatch):
    monkeypatch.setenv("CI_LIB_EMULATE", request.param)
    return npu_smi.NAMES[request.param]


def test_its_answers_agree(name, capsys):
    def ask(*words):
        assert npu_smi.main(["info", *words]) == 0
        return capsys.readouterr().out

    chips, mapping = parsers.parse_info(ask()), parsers.parse_mapping(ask("-m"))
    assert [(chip.health, chip.pids) for chip in chips] == [("OK", ())] * 8
    assert [(chip.card, chip.number) for chip in mapping] == [(chip.card, chip.number) for chip in chips]
    assert [chip.logical_id for chip in mapping] == list(range(8))
    assert ask("-l").split()[:4] == ["Total", "Count", ":", str(chips[-1].card + 1)]
    assert parsers.parse_board(ask("-t", "board", "-i", "3", "-c", "0")) == name
    assert len({len(line) for line in ask().splitlines()}) == 1


def test_another_command_is_a_gap_and_a_bad_id_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("CI_LIB_GANG", str(tmp_path))
    assert npu_smi.main(["info", "-t", "board", "-i", "8"]) == 1
    assert not (tmp_path / "gaps").exists()
    assert npu_smi.main(["info", "-t", "topo", "-i", "3"]) == 1
    assert (tmp_path / "gaps").read_text().partition(" ")[2] == "npu-smi info -t topo -i\n"

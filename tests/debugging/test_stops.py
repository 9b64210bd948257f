"""No limit passes while a process is stopped in a debugger, and each holds again afterwards."""

import os

from ci_lib.debugging import stops
from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, stops_folder
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.supervisor.rules import supervision as rules


def test_the_test_gets_its_whole_limit_again():
    state, _ = rules.decide(rules.begin(rules.Limits(2, 60, 10), 0), rules.Debugged(), 1000)
    assert rules.decide(state, rules.Silence(), 1059)[1] == []
    assert rules.decide(state, rules.Silence(), 1060)[1] == [
        rules.Stop(Fate.TIMED_OUT, "timed out after 60 s")
    ]


def test_the_peers_of_a_failed_rank_get_their_second_again():
    failed = rules.Reported(RankResult(1, Fate.FAILED, "no"), is_done=False)
    state, _ = rules.decide(rules.begin(rules.Limits(2, 60, 10), 0), failed, 5)
    assert rules.stop_at(state) == 5 + rules.PEER_SECONDS
    assert rules.stop_at(rules.decide(state, rules.Debugged(), 1000)[0]) == 1000 + rules.PEER_SECONDS


def test_a_stop_counts_while_it_lasts_and_once_more(tmp_path, monkeypatch):
    monkeypatch.setitem(gang_env.variables, GANG_VARIABLE, str(tmp_path))
    seen = stops.Stops(str(tmp_path))
    assert not seen.has_stood_still()
    with stops.stopped():
        with stops.stopped():
            os.utime(stops_folder(str(tmp_path)), (1, 1))  # a file's time may be coarser than these steps
            assert seen.has_stood_still()
        assert seen.has_stood_still()
    assert [seen.has_stood_still(), seen.has_stood_still()] == [True, False]


def test_a_process_that_has_died_in_a_debugger_holds_nothing_up(tmp_path):
    os.makedirs(f"{stops_folder(str(tmp_path))}/{2**22 + 1}.1")  # above every pid
    seen = stops.Stops(str(tmp_path))
    assert [seen.has_stood_still(), seen.has_stood_still()] == [True, False]

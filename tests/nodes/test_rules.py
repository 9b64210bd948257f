"""Where ranks go, and how a node learns its place. No process is started."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model import nodes
from ci_lib.model.batches import resolve_case
from ci_lib.model.codec import replacing_folder
from ci_lib.model.errors import UsageError
from ci_lib.model.gates import Gate
from ci_lib.model.ipc import protocol
from ci_lib.model.nodes import Layout, Node
from ci_lib.model.suite import Suite
from ci_lib.nodes import facts, messages
from ci_lib.nodes.identity import NodeHints, NodeIdentity, identify
from ci_lib.supervisor import environment

SLURM = {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NODEID": "1", "MASTER_PORT": "7"}


@given(st.integers(1, 256), st.integers(1, 64))
def test_every_rank_has_one_place_and_no_node_has_more_than_its_share(size, count):
    shares = [nodes.ranks_of(node, size, count) for node in range(count)]
    assert [rank for share in shares for rank in share] == list(range(size))
    assert max(map(len, shares)) == len(shares[0]) == nodes.per_node(size, count) <= min(map(len, shares)) + 1


@given(st.integers(0, 63), st.integers(1, 2**22 - 1))
def test_pids_of_nodes_stay_apart(node, pid):
    assert nodes.split_pid(nodes.global_pid(node, pid)) == (node, pid)


def test_a_ranks_variables_are_those_of_torchrun():
    layout = Layout((1000, 2000), ("10.0.0.1", "10.0.0.2"))
    env = environment.for_rank(4, 5, layout)
    names = (
        "MASTER_ADDR",
        "MASTER_PORT",
        "RANK",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "GROUP_RANK",
        "GROUP_WORLD_SIZE",
    )
    assert [env[name] for name in names] == ["10.0.0.1", "1032", "4", "1", "2", "1", "2"]
    templates = {"A": "{endpoint}", "B": "{endpoints}", "C": "{master_addr}:{port0}"}
    assert environment.from_templates(templates, 2, 3, layout, "") == {
        "A": "10.0.0.2:2064",
        "B": "10.0.0.1:1064,10.0.0.1:1065,10.0.0.2:2064",
        "C": "10.0.0.1:1033",
    }


@pytest.mark.parametrize(
    ("ranks", "gate", "expected"),
    [(16, 0, (16, 4, 4)), (0, 0, (4, 4, 1)), (2, 0, (2, 2, 1)), (4, 32, (4, 4, 8)), (None, 0, (1, 1, None))],
)
def test_counts_are_for_all_nodes_together(ranks, gate, expected):
    case = resolve_case(protocol.Test("t", "f", ranks, (Gate(devices=gate),)), Suite("s", nodes=4))
    assert (case.processes, case.nodes, case.devices) == expected


@pytest.mark.parametrize(
    ("flags", "env", "place"),
    [
        (NodeHints(2, 1, "h", 5), SLURM, NodeIdentity(2, 1, "h", 5)),
        (NodeHints(), {**SLURM, "MASTER_ADDR": "h"}, NodeIdentity(2, 1, "h", 7)),
        (NodeHints(), {**SLURM, "SLURM_STEP_NUM_TASKS": "16"}, None),
        (
            NodeHints(),
            {"SLURM_NNODES": "2", "SLURM_NODEID": "0", "SLURM_PROCID": "0"},
            None,
        ),  # a batch script
        (NodeHints(1), SLURM, None),
        (
            NodeHints(port=5),
            {"LWS_GROUP_SIZE": "4", "LWS_WORKER_INDEX": "3", "LWS_LEADER_ADDRESS": "l"},
            NodeIdentity(4, 3, "l", 5),
        ),
        (
            NodeHints(3, port=5),
            {"JOB_COMPLETION_INDEX": "0", "MASTER_ADDR": "j-0.s"},
            NodeIdentity(3, 0, "j-0.s", 5),
        ),
        (
            NodeHints(address="[::1]", port=5),
            {"JOB_COMPLETION_INDEX": "1", "NNODES": "2"},
            NodeIdentity(2, 1, "::1", 5),
        ),
    ],
)
def test_places(flags, env, place):
    assert identify(flags, env) == place


@pytest.mark.parametrize(
    ("flags", "env", "advice"),
    [
        (NodeHints(2), {}, "own --node-rank, from 0 to 1"),
        (NodeHints(2, 2, "h"), {}, "own --node-rank, from 0 to 1"),
        (NodeHints(2, 0), {}, "give --master-addr"),
        (NodeHints(index=1, address="h"), {}, "Give --nnodes"),
        (NodeHints(), {"JOB_COMPLETION_INDEX": "1"}, "set NNODES"),
        (
            NodeHints(),
            {**SLURM, "SLURM_STEP_NUM_NODES": "99", "SLURM_STEP_NUM_TASKS": "99"},
            "the limit is 64",
        ),
    ],
)
def test_a_place_that_is_not_whole_says_what_it_lacks(flags, env, advice):
    with pytest.raises(UsageError, match=advice):
        identify(flags, env)


def test_slurms_first_node_is_not_guessed_where_there_is_no_scontrol(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"`scontrol show hostnames` does not work here.*Set MASTER_ADDR"):
        identify(NodeHints(), {**SLURM, "SLURM_STEP_NODELIST": "npu[07-08]"})


def test_differences_are_shown_and_long_lists_are_cut():
    first, other = Node(0, "a", ""), Node(1, "b", "")
    assert not facts.compare(first, {"x": "error: here"}, other, {"x": "error: there"})
    error = facts.compare(
        first, {"torch": "2.1", "t": ""}, other, {"torch": "2.2", **dict.fromkeys("0123456789ABCDEFGHIJ", "")}
    )
    assert str(error).splitlines()[:2] == [
        "node 1 (b) differs from node 0 (a): torch is 2.1 on node 0, and 2.2 on node 1",
        "only node 0 has t",
    ]
    assert "and 2 more" in str(error)


def test_only_whole_folders_are_replaced():
    replace = replacing_folder("/w", "/home/é")
    assert (
        replace(rb'"/w/a.py\n/w/b /x/w/c /work/d"') == rb'"/home/\u00e9/a.py\n/home/\u00e9/b /x/w/c /work/d"'
    )


@pytest.mark.parametrize(
    "record", [protocol.Task("", "", "", command="x"), protocol.Fork(0, protocol.Task("", "", ""))]
)
def test_no_node_takes_a_task_from_another(record):
    for codec in (messages.ORDERS, messages.REPORTS):
        with pytest.raises(ValueError, match="not a record"):
            codec.decode(protocol.MESSAGES.encode(record))

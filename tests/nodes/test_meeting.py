"""Who may join a run, and what happens if somebody does not. Commands stand in for tests, so torch is not needed."""

import concurrent.futures
import contextlib
import os
import pickle
import shutil
import signal
import socket
import socketserver
import threading
from pathlib import Path

import pytest

from ci_lib.nodes.link import DATA, Link, LinkError
from tests.nodes.hosts import TOKEN
from tests.support import PATIENCE, REPOSITORY, leaks, wait_until

pytestmark = pytest.mark.slow

HOLD = 'touch "$SCRATCH/began"; until [ -e "$SCRATCH/go" ]; do sleep 0.02; done'


def suite(hosts, *commands, keys=""):
    for host in hosts:
        listed = "".join(f"      - {command!r}\n" for command in commands)
        host.write("pipelines/ci.yml", f"version: 1\nsuites:\n  s:\n    {keys}\n    command:\n{listed}")


def hold(hosts, *more):
    suite(hosts, *more, HOLD)
    started = hosts.start("run", "s")
    wait_until(lambda: all((host.scratch / "began").exists() for host in hosts), "the command to begin")
    return started


def release(hosts):
    for host in hosts:
        (host.scratch / "go").touch()


def connect(hosts):
    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", hosts.port), PATIENCE)

    return wait_until(attempt, "node 0 to listen")


def test_a_node_hides_a_secret_that_only_it_knows(pair):
    suite = "{command: 'echo $KEY; test $RANK = 0', ranks: 2, pass_env: KEY}"
    pair.write("pipelines/ci.yml", f"{{version: 1, suites: {{s: {suite}}}}}")
    ran = pair.finish([pair.start_one(index, "run", "s", env={"KEY": f"zq7key{index}"}) for index in (0, 1)])
    assert (ran.code, "{env:KEY}" in ran.output) == (1, True)
    assert [leaks(host, "zq7key") for host in pair] == [[], []]


def test_commands_span_three_nodes_and_only_node_0_has_results(make_hosts):
    hosts = make_hosts(3)
    note = 'echo "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK" > "$SCRATCH/rank$RANK"'
    suite(hosts, note, 'echo "from $RANK"; [ $RANK != 3 ] || exit 7; sleep 9999', "true", keys="ranks: 5")
    ran = hosts.run("run", "s")
    seen = [sorted(file.read_text().strip() for file in host.scratch.glob("rank*")) for host in hosts]
    assert seen == [["0/5 0/2 0", "1/5 1/2 0"], ["2/5 0/2 1", "3/5 1/2 1"], ["4/5 0/1 2"]]
    first, failed, last = ran.cases.values()
    assert (ran.code, first.outcome, last.outcome) == (1, "passed", "passed")
    assert failed.message == "rank 3: exited with code 7"
    assert "rank 4: stopped by ci-lib [node 2 (host2)]" in failed.text
    assert "It failed on host1." in failed.text
    [log] = hosts[0].folder.glob("ci-results/*/s/logs/*.rank4.log")
    assert log.read_text() == "from 4\n"
    assert not [file for host in hosts[1:] for file in host.folder.glob("ci-results/*/*")]
    assert not [host for host in hosts[1:] if (host.scratch / "junit0.xml").exists()]


def test_each_job_of_a_workflow_spans_the_nodes_and_steps_run_once(pair):
    pair.write(
        "pipelines/ci.yml",
        """
        version: 1
        matrices: {m: {axes: {SIZE: [s, l]}}}
        suites: {s: {nodes: 8, command: 'echo $SIZE >> "$SCRATCH/seen"'}}
        workflows: {w: {stages: {a: {name: b, run: 'echo step >> "$SCRATCH/seen"'}, t: {suite: s, matrix: m}}}}
        """,
    )
    assert pair.run("run", "w").code == 0
    assert [(host.scratch / "seen").read_text().split() for host in pair] == [["step", "s", "l"], ["s", "l"]]


@pytest.mark.parametrize("index", [0, 1])
def test_a_node_that_never_comes_is_named(pair, index):
    suite(pair, "true")
    ran = pair[index].finish(pair.start_one(index, "run", "s", "--deadline", "3"))
    assert ran.code == 3
    assert f"node {1 - index} never came to port {pair.port} of 127.0.0.1" in ran.output
    assert index or "node 1 never came" in ran.cases["(job)"].message


def test_nodes_that_have_come_hear_of_the_one_that_has_not(make_hosts):
    hosts = make_hosts(3)
    suite(hosts, "true")
    other = hosts.start_one(2, "run", "s")
    wait_until(lambda: "joining" in other.log.read_text())
    first = hosts.start_one(0, "run", "s", "--node-wait", "5")
    ran = [hosts[0].finish(first), hosts[2].finish(other)]
    assert [(node.code, "error: node 1 never came" in node.output) for node in ran] == [(3, True)] * 2


def test_strangers_are_refused_before_and_during_a_run(pair):
    suite(pair, HOLD)
    first = pair.start_one(0, "run", "s")

    def harass():
        for garbage in (
            b"GET / HTTP/1.1\r\n\r\n",
            os.urandom(1 << 16),
            pickle.dumps(print),
            b"ci-lib nodes 1\n" + bytes(64),
        ):
            with connect(pair) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(garbage)
                while stranger.recv(4096):
                    pass
        ran = pair[1].finish(pair.start_one(1, "run", "s", env={"CI_LIB_NODE_TOKEN": "another"}))
        assert (ran.code, "has another token" in ran.output) == (2, True)

    with contextlib.ExitStack() as silent:
        for _ in range(200):
            silent.enter_context(connect(pair))
        harass()
        other = pair.start_one(1, "run", "s", env={"CI_LIB_NODE_TOKEN": f"{TOKEN}\n"})  # as read from a file
        wait_until((pair[1].scratch / "began").exists)
        harass()
        twin = pair[1].finish(pair.start_one(1, "run", "s"))
        assert (twin.code, "no such place is free" in twin.output) == (2, True)
        release(pair)
        ran = pair.finish([first, other])
    assert ran.code == 0
    assert "refused a connection from 127.0.0.1, which has another token" in ran.output


def test_it_listens_only_where_it_is_told_and_the_token_goes_nowhere(pair):
    started = hold(pair, "env; cat /proc/*/cmdline 2>&1 | tr -d [:cntrl:] || true")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", pair.port))
    children = {pid for host in pair for pid in host.processes()} - {process.pid for process in started}
    assert children
    for pid in children:
        with contextlib.suppress(OSError):
            assert TOKEN.encode() not in Path(f"/proc/{pid}/environ").read_bytes()
    release(pair)
    assert pair.finish(started).code == 0
    files = [file for host in pair for file in host.folder.parent.rglob("*") if file.is_file()]
    assert any(b"LOCAL_RANK=" in file.read_bytes() for file in files)
    assert not [file for file in files if TOKEN.encode() in file.read_bytes()]


def test_nodes_meet_although_node_0_maps_its_own_name_to_loopback(apart):
    for host, address in zip(apart, ("127.0.1.1", apart[0].address)):
        (host.scratch / "hosts").write_text(f"127.0.0.1 localhost\n{address} host0\n")
        host.shell('mount --bind "$SCRATCH/hosts" /etc/hosts')
    suite(apart, f"test $MASTER_ADDR = {apart[0].address}")
    assert apart.run("run", "s", "--master-addr", "host0").code == 0


def test_a_port_in_use_is_an_error_on_both_nodes(pair):
    suite(pair, "true")
    with socketserver.TCPServer(("127.0.0.1", pair.port), socketserver.BaseRequestHandler) as other_program:
        threading.Thread(target=other_program.serve_forever, args=(0.05,), daemon=True).start()
        ran = pair.run("run", "s", "--node-wait", "1")
        other_program.shutdown()
    assert (ran.code, "another program listens" in ran.output) == (3, True)
    assert "what listens there" in pair.outputs[1]


def test_without_a_token_flags_are_an_error_and_a_clusters_variables_a_warning(pair):
    suite(pair, "true")
    ran = pair.run("run", "s", env={"CI_LIB_NODE_TOKEN": ""})
    assert (ran.code, "set CI_LIB_NODE_TOKEN" in ran.output) == (2, True)
    ran = pair[1].run(
        "run", "s", env={"CI_LIB_NODE_TOKEN": "", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1"}
    )
    assert (ran.code, "Slurm has 2 nodes, and each runs alone" in ran.output) == (0, True)


@pytest.mark.parametrize(
    "variables",
    [
        {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "{}", "LWS_LEADER_ADDRESS": "localhost"},
        {"NNODES": "2", "JOB_COMPLETION_INDEX": "{}", "MASTER_ADDR": "127.0.0.1"},
    ],
)
def test_kubernetess_variables_stand_for_the_flags(pair, variables):
    suite(pair, "test $GROUP_WORLD_SIZE = 2")
    envs = [{name: value.format(index) for name, value in variables.items()} for index in range(2)]
    started = [
        host.start("run", "s", env={**env, "MASTER_PORT": str(pair.port)}) for host, env in zip(pair, envs)
    ]
    assert pair.finish(started).code == 0


def test_another_command_is_an_error_that_shows_no_command(pair):
    suite(pair[:1], 'touch "$SCRATCH/ran"')
    suite(pair[1:], "true")
    assert pair.run("run", "s").code == 2
    assert all(
        "node 1 (host1) differs from node 0 (host0): the checksum of the suite's `commands`" in output
        for output in pair.outputs
    )
    assert not any((host.scratch / "ran").exists() for host in pair)


def test_another_ci_lib_is_an_error(pair):
    suite(pair, "true")
    copy = shutil.copytree(REPOSITORY / "ci_lib", pair[1].folder / "ci_lib")  # `python -m` finds it first
    (copy / "nox.py").write_text("")
    assert pair.run("run", "s").code == 2
    assert all("differs from node 0 (host0): ci-lib is " in output for output in pair.outputs)


@pytest.mark.parametrize("index", [0, 1])
def test_a_slip_on_one_node_ends_all_alike(pair, index):
    suite(pair, "true")
    pair[index].write("pipelines/ci.yml", "version: 1\nsuites: {other: {command: 'true'}}")
    assert pair.run("run", "s").code == 2
    assert all("Unknown suite or workflow 's'" in output for output in pair.outputs)


def test_a_failed_setup_on_another_node_is_shown_on_node_0(pair):
    suite(pair, "true", keys="setup: test $CI_LIB_HOST = host0")
    ran = pair.run("run", "s", "--here")
    assert (ran.code, "node 1 (host1): the setup command" in ran.output) == (1, True)


def test_a_killed_node_0_leaves_nothing_on_the_other(pair):
    first, other = hold(pair)
    first.kill()
    ran = pair[1].finish(other)
    assert (ran.code, "node 0 (127.0.0.1) has died" in ran.output) == (3, True)
    assert not pair[1].processes()


def test_stopping_node_0_stops_all(pair):
    started = hold(pair)
    started[0].send_signal(signal.SIGINT)
    assert pair.finish(started).code == 130


def test_stopping_another_node_is_the_loss_of_that_node(pair):
    first, other = hold(pair)
    other.terminate()
    ran = pair[0].finish(first)
    assert (ran.code, pair[1].finish(other).code) == (3, 143)
    assert "node 1 (host1): stopped by SIGTERM" in ran.output


def test_a_flood_of_output_keeps_its_start_and_its_end(pair):
    suite(pair, "echo first; head -c 50000000 /dev/zero; echo last; exit $RANK")
    [case] = pair.run("run", "s").cases.values()
    assert case.message == "rank 1: exited with code 1"
    [log] = pair[0].folder.glob("ci-results/*/s/logs/*.rank1.log")
    content = log.read_bytes()
    assert (content[:6], content[-5:]) == (b"first\n", b"last\n")
    whole = [log, *pair[1].folder.glob("ci-results/*/s.node1/logs/*.rank1.log")][-1]
    assert whole.stat().st_size == 50_000_011
    for host in pair:
        shutil.rmtree(host.folder / "ci-results")


@pytest.mark.parametrize("harm", [lambda frame: frame[:-1] + b"!", lambda frame: frame + frame])
def test_a_frame_that_is_changed_or_repeated_ends_the_link(harm):
    class Tampered(socket.socket):
        def sendall(self, data, *flags):
            super().sendall(harm(data) if data.endswith(b"order") else data, *flags)

    with socket.create_server(("127.0.0.1", 0)) as server, Tampered() as client:
        client.connect(server.getsockname())
        with server.accept()[0] as accepted, concurrent.futures.ThreadPoolExecutor() as pool:
            joining = pool.submit(Link, client, TOKEN, False)
            with (
                contextlib.closing(Link(accepted, TOKEN, True)) as first,
                contextlib.closing(joining.result()) as other,
            ):
                other.send(DATA, b"order")
                with pytest.raises(LinkError, match="changed on its way"):
                    list(first.frames())

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
import torch.multiprocessing as mp
from helpers import total


def sums_over_tcp(rank):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{os.environ['TAKEN_PORT']}", rank=rank, world_size=2)
    assert total(1) == 2
    dist.destroy_process_group()


def test_taken_port_is_moved():
    """passed"""
    mp.spawn(sums_over_tcp, nprocs=2)


def server(port):
    return dist.TCPStore("localhost", port, is_master=True, timeout=timedelta(seconds=60))


def test_store_keeps_the_port_it_asked_for():
    """passed"""
    for port in range(40000, 40030):  # more than a lease has room for at once
        store = server(port)
        store.set("key", str(port))
        assert store.port == port
        assert dist.TCPStore(host_name="127.0.0.1", port=port).get("key") == str(port).encode()


def joins(rank, port):
    dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60)).set(f"joined {rank}", "")


def test_children_with_an_emptied_environment_follow_the_move():
    """passed"""
    store, script = server(29533), "import fixed_ports; fixed_ports.joins(1, 29533)"
    with mock.patch.dict(os.environ, clear=True):
        mp.spawn(joins, [29533])
        joins(2, 29533)
    subprocess.run([sys.executable, "-c", script], env={}, check=True)
    store.wait([f"joined {rank}" for rank in range(3)])
    assert subprocess.run(["/usr/bin/env"], env={}, capture_output=True, check=True).stdout == b""


def test_free_port_is_left_alone():
    """passed"""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    store = server(port)
    socket.create_connection(("127.0.0.1", store.port)).close()


def test_kernel_chooses_the_port():
    """passed"""
    store = server(0)
    store.set("key", "value")
    assert dist.TCPStore("127.0.0.1", store.port).get("key") == b"value"


def clashes(rank, port=29600):
    with pytest.raises(RuntimeError, match=r"(?i)address already in use"):
        server(port)


def test_clash_between_stores_still_happens():
    """passed"""
    store = server(29600)
    mp.spawn(clashes)
    del store


def test_plain_sockets_find_a_moved_store():
    """passed"""
    store = server(29534)
    socket.create_connection(("localhost", store.port)).close()
    with pytest.raises(OSError, match="Address already in use"):
        socket.create_server(("127.0.0.1", 29534))


def test_clash_with_a_socket_still_happens():
    """passed"""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        clashes(0, holder.getsockname()[1])


def test_nested_torchrun():
    """passed"""
    script = "import torch.distributed as d; d.init_process_group('gloo'); d.destroy_process_group()"
    Path("script.py").write_text(script)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run([*command, f"--master-port={os.environ['TAKEN_PORT']}", "script.py"], check=True)

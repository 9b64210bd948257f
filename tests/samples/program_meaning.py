"""What a Python program that `subprocess` starts can see of how it was started. A warm start must keep it all."""

import asyncio
import gzip
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

HEAD = "import os, sys\nimport torch\n"
# A cold start maps torch's libraries itself. A fork finds them mapped before its first import of torch.
PROBE = "import os, sys\nwarm = 'libtorch' in open('/proc/self/maps').read()\nimport torch\n"
IS_WARM = "COLD" not in os.environ


@pytest.fixture
def run(tmp_path):
    def run(body, *args, head=HEAD, python=(sys.executable,), **options):
        (tmp_path / "program.py").write_text(head + textwrap.dedent(body))
        options = {"cwd": tmp_path, "capture_output": True, "text": True, **options}
        return subprocess.run([*python, "program.py", *args], check=False, **options)

    return run


@pytest.mark.parametrize("way", ["script", "module", "code", "shebang", "unbuffered"])
def test_is_warm_and_knows_its_command_line(way, tmp_path):
    """passed"""
    body = PROBE + "print(repr((warm, __name__, sys.argv, sys.path[0], open('/proc/self/cmdline').read())))"
    (tmp_path / "tool.py").write_text(f"#!{sys.executable}\n{body}")
    (tmp_path / "tool.py").chmod(0o755)
    file, folder = str(tmp_path / "tool.py"), str(tmp_path)
    command, first, path = {
        "script": ([sys.executable, "tool.py"], "tool.py", folder),
        "module": ([sys.executable, "-m", "tool"], file, folder),
        "code": ([sys.executable, "-c", body], "-c", ""),
        "shebang": ([file], file, folder),
        "unbuffered": ([sys.executable, "-u", "tool.py"], "tool.py", folder),
    }[way]
    *seen, line = eval(subprocess.check_output([*command, "a b"], cwd=tmp_path))
    assert seen == [IS_WARM, "__main__", [first, "a b"], path]
    assert line.endswith(f"{command[-1]}\0a b\0")


def test_sees_only_what_it_has_imported(run):
    """passed"""
    run("import torch._dynamo")
    body = """
        import sys
        print("torch" in sys.modules, "pytest" in sys.modules)
        import torch
        print("torch.nn.functional" in sys.modules, "torch._dynamo" in sys.modules, "_dynamo" in vars(torch))
    """
    assert run(body, head="").stdout.split() == ["False", "False", "True", "False", "False"]


def test_is_the_callers_child_with_its_streams(run, tmp_path):
    """passed"""
    read, write = os.pipe()
    body = "print(os.getppid(), os.getpgrp(), input(), os.getcwd()); os.write(int(sys.argv[1]), b'x'); sys.exit('no')"
    done = run(body, str(write), input="fed\n", pass_fds=[write])
    os.close(write)
    assert done.stdout.split() == [str(os.getpid()), str(os.getpgrp()), "fed", str(tmp_path)]
    assert (done.returncode, done.stderr, os.read(read, 2), os.read(read, 1)) == (1, "no\n", b"x", b"")


def test_gets_the_variables_that_preexec_fn_sets(run):
    """passed"""
    done = run("print(os.environ['FRUIT'])", head="import os\n", preexec_fn=lambda: os.putenv("FRUIT", "fig"))
    assert done.stdout == "fig\n"


def test_a_closed_stream_stays_closed():
    """passed"""
    kept = os.dup(1)
    os.close(1)
    try:
        done = subprocess.run([sys.executable, "-c", HEAD + "sys.exit(sys.stdout is not None)"], check=False)
    finally:
        os.dup2(kept, 1)
        os.close(kept)
    assert done.returncode == 0


def test_can_have_a_session_of_its_own(run):
    """passed"""
    assert run("print(os.getsid(0) == os.getpid())", start_new_session=True).stdout == "True\n"


def test_traceback_is_the_programs_own(run, tmp_path):
    """passed"""
    lines = run("raise KeyError(1)").stderr.splitlines()
    assert lines[1:] == [
        f'  File "{tmp_path}/program.py", line 3, in <module>',
        "    raise KeyError(1)",
        "KeyError: 1",
    ]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("sys.exit(259)", 3),
        ("os.abort()", -signal.SIGABRT),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("def f(:", 1),
        ("import ctypes; c = ctypes.CDLL(None); c.on_exit(c.abort, None)", -signal.SIGABRT),
    ],
    ids=["exit", "crash", "interrupt", "syntax", "native-exit-handler"],
)
def test_exit_status(run, body, code):
    """passed"""
    assert run(body).returncode == code


def test_ends_as_an_interpreter_does(run):
    """passed"""
    body = """
        import atexit, threading, time
        class Global:
            def __del__(self): print("destructor")
        kept = Global()
        atexit.register(print, "handler")
        threading.Timer(0.1, print, ["thread"]).start()
    """
    assert run(body).stdout.split() == ["thread", "handler", "destructor"]


def test_variable_set_before_the_import_counts(run):
    """passed"""
    body = "import torch\nprint(bool(torch.jit._state._enabled))"
    assert run(body, head="import os\nos.environ['PYTORCH_JIT'] = '0'\n").stdout == "False\n"
    assert run(body, env={**os.environ, "PYTORCH_JIT": "0"}).stdout == "False\n"
    assert run(body).stdout == "True\n"


@pytest.mark.parametrize("name", ["torch", "logging"])
def test_its_own_modules_come_first(run, tmp_path, name):
    """passed"""
    run("pass")
    (tmp_path / f"{name}.py").write_text("print('local'); raise SystemExit")
    assert run("import logging").stdout == "local\n"


def test_interpreter_options_count(run):
    """passed"""
    assert run("print(__debug__)", python=(sys.executable, "-O")).stdout == "False\n"


def test_has_its_own_randomness(run):
    """passed"""
    body = "import numpy, random; print(random.random(), numpy.random.rand(), torch.rand(1).item())"
    assert all(one != other for one, other in zip(run(body).stdout.split(), run(body).stdout.split()))


def test_asyncio_can_wait_for_it():
    """passed"""

    async def status():
        return await (await asyncio.create_subprocess_exec(sys.executable, "-c", HEAD + "sys.exit(4)")).wait()

    assert asyncio.run(status()) == 4


def test_torchrun_and_its_ranks_are_warm(run, tmp_path):
    """passed"""
    body = """
        torch.distributed.init_process_group("gloo")
        total = torch.tensor(int(warm))
        torch.distributed.all_reduce(total)
        open(f"rank{os.environ['RANK']}", "w").write(str(total.item()))
        torch.distributed.destroy_process_group()
    """
    launcher = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    )
    assert run(body, head=PROBE, python=launcher).returncode == 0
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == [str(2 * IS_WARM)] * 2


def look(_):
    return os.getppid(), "libtorch" in Path(f"/proc/{os.getppid()}/maps").read_text(), torch.rand(1).item()


def test_fork_servers_children_are_its_own_and_warm():
    """passed"""
    with multiprocessing.get_context("forkserver").Pool(2, maxtasksperchild=1) as pool:
        (server, is_warm, one), (_, _, other) = pool.map(look, range(2), chunksize=1)
    assert (server != os.getpid(), is_warm, one != other) == (True, IS_WARM, True)


def test_streams_can_be_wrapped_again(run):
    """passed"""
    body = "sys.stdout.reconfigure(encoding='utf-8'); print(sys.stdout.seekable(), sys.stdin.name, sys.stderr.name)"
    assert run(body).stdout == "False <stdin> <stderr>\n"


def test_a_compressed_file_that_is_left_open_is_finished(run, tmp_path):
    """passed"""
    run("import gzip; file = gzip.open('out.gz', 'wt'); file.write('hello')")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == b"hello"


def test_logging_that_is_set_up_before_an_import_spares_its_loggers(run):
    """passed"""
    head = "import logging.config; logging.config.dictConfig({'version': 1})\nimport torch\n"
    assert run("print(logging.getLogger('torch').disabled)", head=head).stdout == "False\n"

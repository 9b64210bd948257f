"""Random libraries that act on import, and programs that use them and print all that they can see."""

import json
import random

# Each is one library's body. It reads something into VALUE, changes its process, or both.
DETERMINED = [
    "VALUE = os.environ.get('MODE')",
    "VALUE = sorted(name for name in os.environ if name.startswith('MODE'))",
    "VALUE = dict(os.environ).get('MODE')",
    "VALUE = os.environb.get(b'MODE')",
    "VALUE = os.environ.setdefault('MODE', 'from {name}')",
    "os.environ['MODE'] = 'set by {name}'",
    "os.environ.pop('MODE', None)",
    "VALUE = os.path.basename(os.getcwd())",
    "VALUE = [word for word in sys.argv[1:] if word == '--fast']",
    "from sys import argv; VALUE = '--fast' in argv",
    "VALUE = open('settings').read() if os.path.exists('settings') else None",
    "import pathlib; VALUE = pathlib.Path('settings').is_file()",
    "VALUE = sorted(name for name in os.listdir() if name.startswith('sett'))",
    "try:\n    import optional\n    VALUE = optional.VALUE\nexcept ImportError:\n    pass",
    "import importlib.util; VALUE = bool(importlib.util.find_spec('optional'))",
    "VALUE = sys.stdin.read()",
    "VALUE = os.read(0, 10)",
    "import socket; VALUE = socket.gethostname() == 'patched'",
    "import socket; socket.gethostname = lambda: 'patched'",
    "import registry; registry.NAMES.append('{name}')",
    "import registry; VALUE = list(registry.NAMES)",
    "VALUE = sorted(name for name in sys.modules if name.startswith('lib'))",
    "import logging; logging.basicConfig(level=logging.ERROR, format='{name} %(message)s')",
    "import signal; signal.signal(signal.SIGUSR1, signal.SIG_IGN)",
    "import atexit; atexit.register(print, 'exit of {name}')",
    "class Kept:\n    def __del__(self): os.write(1, b'destroyed\\n')\nKEPT = Kept()",
    "print('printed by {name}'); print('and more', file=sys.stderr)",
    "os.write(1, b'written by {name}\\n')",
    "import warnings; warnings.warn('from {name}')",
    "import warnings; warnings.simplefilter('ignore')",
    "os.umask(0o077)",
    "sys.path.append('/from/{name}')",
    "sys.setrecursionlimit(4321)",
    "with open(os.environ['COUNTS'] + '/{name}', 'a') as file: file.write('.'); VALUE = file.tell()",
    "import subprocess; VALUE = subprocess.run(['cat', 'settings'], capture_output=True).stdout",
    "import threading; threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
    "FILE = open(__file__); LATER = lambda: len(FILE.read())",
    "import random; random.seed(7); LATER = random.random",
    "import random; LATER = random.Random(7).random",
    "FORKS = []; os.register_at_fork(after_in_child=lambda: FORKS.append(1)); LATER = lambda: FORKS",
    "PID = os.getpid(); LATER = lambda: PID == os.getpid()",
    "import multiprocessing; VALUE = multiprocessing.current_process().name",
    "import socket\nwith socket.socket() as probe: probe.bind(('127.0.0.1', 0))",
    "if os.environ.get('MODE') == 'b': raise ValueError('{name} refuses')",
]
# No two processes get the same.
UNIQUE = [
    "import uuid; UNIQUE = lambda value=uuid.uuid4().hex: value",
    "import secrets; UNIQUE = lambda value=secrets.token_hex(): value",
    "import random; UNIQUE = lambda value=random.Random().random(): value",
    "import random; UNIQUE = random.Random().random",
    "import random; UNIQUE = lambda value=(random.random(), random.getstate()[1][0]): value",
    "UNIQUE = lambda value=time.time_ns(): value",
    "from datetime import datetime; UNIQUE = lambda value=datetime.now(): value",
    "import uuid; UNIQUE = lambda value=uuid.uuid1(): value",
    "UNIQUE = lambda value=os.getpid(): value",
]
STATEMENTS = [
    "os.environ['MODE'] = 'set by the program'",
    "import socket; socket.gethostname = lambda: 'patched'",
    "import logging; logging.basicConfig(level=logging.INFO, format='program %(message)s')",
    "sys.modules['optional'] = None",
    "print('between')",
    "os.chdir('..')",
]
# Native code is not watched, so this counts the processes in which an import really ran.
HEAD = """\
import ctypes, os, sys, time
libc = ctypes.CDLL(None)
libc.close(libc.creat(b"%s/%s-%d" % (os.environb[b"IMPORTS"], __name__.encode(), libc.getpid()), 0o600))
time.sleep(0.06)
main, VALUE, LATER, UNIQUE = None, None, lambda: None, lambda: None
"""
REPORT = """\
import logging, os, signal, sys, threading
import registry

def show():
    libraries = [module for name, module in sorted(sys.modules.items()) if name.startswith("lib")]
    print([(module.__name__, module.VALUE, module.LATER()) for module in libraries], registry.NAMES)
    print(os.environ.get("MODE"), signal.getsignal(signal.SIGUSR1), os.umask(0), sys.getrecursionlimit())
    print([entry for entry in sys.path if "/from/" in entry], threading.active_count(), "--fast" in sys.argv)
    logging.info("shown at INFO")
    logging.error("shown at ERROR")
    with open(os.environ["UNIQUE"], "a") as file:
        file.writelines(f"{module.__name__} {module.UNIQUE()}\\n" for module in libraries if module.UNIQUE())
"""
TESTS = """\
import json, multiprocessing, os, pathlib, subprocess, sys, pytest

HERE = pathlib.Path(__file__).parent

@pytest.mark.parametrize("start", json.loads((HERE / f"{__name__}.json").read_text()))
def test_start(start, monkeypatch, capfd, request):
    folder, name = HERE / start["folder"], start["program"]
    for path, text in ((folder / "settings", start["settings"]), (HERE / "optional.py", start["optional"])):
        if text is None:
            path.unlink(missing_ok=True)
        elif not path.exists() or path.read_text() != text:
            path.write_text(text)
    for variable, value in start["env"].items():
        monkeypatch.setenv(variable, value)
    monkeypatch.chdir(folder)
    if start["way"] == "spawn":
        modules = [type(sys)(step) for step in (name, *start["steps"])]  # only the child imports the real ones
        for module in modules:
            exec("def main(): pass", vars(module))
            monkeypatch.setitem(sys.modules, module.__name__, module)
        main, *others = (module.main for module in modules)
        child = multiprocessing.get_context("spawn").Process(None, main, request.node.nodeid, others)
        child.start()
        child.join()
        code = child.exitcode
    else:
        source = (HERE / f"{name}.py").read_text()
        words = {"script": [HERE / f"{name}.py"], "module": ["-m", name], "code": ["-c", source]}[start["way"]]
        command = [sys.executable, *words, *start["arguments"]]
        code = subprocess.run(command, input=start["input"], text=True).returncode
    out, err = capfd.readouterr()
    err = [line for line in err.splitlines() if not line.startswith(" ")]  # without tracebacks' frames
    with open(os.environ["SEEN"], "a") as file:
        print(json.dumps([start, code, out, err]), file=file)
"""


def generate(seed, programs=3, starts=6):
    """Returns the files, by path. A second test file goes on with each program's starts."""
    dice = random.Random(seed)
    names = [f"lib{number}" for number in range(6)]
    files = {"site-packages/registry.py": "NAMES = []", "site-packages/report.py": REPORT}
    determined = DETERMINED
    if seed % 2:  # after a fixed seed, no draw from the global generator is unique
        unique = [line for line in UNIQUE if "random.random()" not in line]
    else:
        unique, determined = UNIQUE, [line for line in DETERMINED if "random.seed" not in line]
    for number, name in enumerate(names):
        lines = [
            dice.choice(unique if dice.random() < 0.15 else determined) for _ in range(dice.randint(1, 2))
        ]
        if number and dice.random() < 0.3:
            lines.insert(dice.randint(0, 1), f"import {dice.choice(names[:number])}")
        files[f"site-packages/{name}.py"] = HEAD + "\n".join(lines).format(name=name)
    chosen = {"test_a": [], "test_b": []}
    for number in range(programs):
        lines = [f"import {name}" for name in dice.sample(names, dice.randint(1, 3))]
        if dice.random() < 0.4:
            lines.insert(dice.randrange(len(lines)), dice.choice(STATEMENTS))
        main = "from report import show\ndef main(*_): show()\nif __name__ == '__main__': main()\n"
        files[f"program{number}.py"] = "\n".join(["import os, sys", *lines, main])
        start = {
            "program": f"program{number}",
            "way": dice.choice(["script", "module", "code", "spawn", "spawn"]),
        }
        start |= {
            "folder": "one",
            "env": {},
            "arguments": [],
            "settings": None,
            "optional": None,
            "input": "",
            "steps": [],
        }
        steps = dice.sample(names, 3)
        for turn in range(starts):
            start["steps"] = dice.choice([[], steps[:1], steps[:2], steps[::2]])
            chosen["test_a" if turn < starts / 2 else "test_b"].append(start)
            start = {**start, **dice.choice(_changes(dice))}
    for name, own in chosen.items():
        files |= {f"{name}.py": TESTS, f"{name}.json": json.dumps(own)}
    return {**files, "one/keep": "", "two/keep": ""}


def _changes(dice):
    return [
        {},
        {"folder": dice.choice(["one", "two"])},
        {"env": dice.choice([{}, {"MODE": "a"}, {"MODE": "b"}, {"MODE_TOO": "c"}])},
        {"arguments": dice.choice([[], ["--fast"]])},
        {"settings": dice.choice([None, "one", "two"])},
        {"optional": dice.choice([None, "VALUE = 1", "VALUE = 22"])},
        {"input": dice.choice(["", "typed"])},
    ]

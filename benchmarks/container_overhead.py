"""What an up-to-date container adds to a job: `python benchmarks/container_overhead.py BASE_IMAGE`.

BASE_IMAGE needs only Python. The job is a command that does nothing, in a project of 2,000 files, so
the difference is all ours: hashing, finding, starting, copying in and out, removing. Exits 1 above 3 s.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ci_lib.containers import engine

ROUNDS = 7
BOUND = 3.0
PIPELINE = """\
version: 1
images: {overhead: {context: image}}
matrices: {m: {image: overhead, axes: {device: cpu}}}
suites: {s: {command: "true"}}
"""


def write_project(folder, base):
    files = {f"src/{number // 50}/{number}.py": "pass\n" * 1000 for number in range(2000)}
    files |= {"pipelines/ci.yml": PIPELINE, "image/Dockerfile": f"FROM {base}\nLABEL use=benchmark\n"}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def ci_lib(folder, command, *flags):
    """Seconds, and the last word of the output."""
    started = time.perf_counter()
    words = [sys.executable, "-m", "ci_lib", command, "s", "--matrix", "m", *flags]
    output = subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - started, output.split()[-1]


def main(base):
    with tempfile.TemporaryDirectory() as name, engine.connect() as api:
        folder = Path(name)
        write_project(folder, base)
        _, image = ci_lib(folder, "build")
        try:
            pairs = [(ci_lib(folder, "run", "--here")[0], ci_lib(folder, "run")[0]) for _ in range(ROUNDS)]
        finally:
            api.remove_image(image)
    here, contained = map(statistics.median, zip(*pairs))
    added = statistics.median(inside - outside for outside, inside in pairs)
    print(f"here {here:.2f} s, in a container {contained:.2f} s: it adds {added:.2f} s (bound {BOUND:g} s)")
    return added > BOUND


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)

"""Wall time of suites in the shapes that real projects have, against plain pytest, with no flags and no history.

Usage: python benchmarks/shapes.py [--rounds N] [SHAPE ...]
"""

import argparse
import tempfile
import textwrap
from pathlib import Path

from compare import Suite, compare

RANK = """
    import os
    import torch
    import torch.distributed as dist

    def all_reduce(rank, init_method):
        dist.init_process_group("gloo", init_method, rank=rank, world_size=2)
        tensor = torch.tensor([rank + 1.0])
        dist.all_reduce(tensor)
        assert tensor.item() == 3
        dist.destroy_process_group()

    if __name__ == "__main__":
        all_reduce(int(os.environ["RANK"]), "env://")
"""
LIBRARY = {
    "rank.py": RANK,
    "trainer/__init__.py": """
        import os
        import torch
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        import torch._dynamo
    """,
    "test_library.py": """
        import pytest
        import torch.multiprocessing as mp
        import trainer
        from rank import all_reduce

        def rank_main(rank, init_method):
            assert trainer.torch._dynamo.config
            all_reduce(rank, init_method)

        @pytest.mark.parametrize("number", range(12))
        def test_spawn(number, tmp_path):
            mp.spawn(rank_main, [f"file://{tmp_path}/store"], nprocs=2)
    """,
}
FORKSERVER = {
    "rank.py": RANK,
    "test_pool.py": """
        import pytest
        import torch.multiprocessing as mp
        from rank import all_reduce

        @pytest.mark.parametrize("number", range(12))
        def test_pool(number, tmp_path):
            with mp.get_context("forkserver").Pool(2) as pool:
                pool.starmap(all_reduce, [(rank, f"file://{tmp_path}/store") for rank in range(2)], chunksize=1)
    """,
}
TORCHRUN = {
    "rank.py": RANK,
    "test_torchrun.py": """
        import subprocess
        import pytest

        @pytest.mark.parametrize("number", range(12))
        def test_torchrun(number):
            subprocess.run(["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "rank.py"], check=True)
    """,
}
DRIVERS = {
    "rank.py": RANK,
    "test_drivers.py": """
        import pytest
        import torch.multiprocessing as mp
        from rank import all_reduce

        def driver(init_method):
            mp.spawn(all_reduce, [init_method], nprocs=2)

        @pytest.mark.parametrize("number", range(12))
        def test_driver(number, tmp_path):
            process = mp.get_context("spawn").Process(target=driver, args=[f"file://{tmp_path}/store"])
            process.start()
            process.join()
            assert process.exitcode == 0
    """,
}
ONE_SPAWN = """
    import settings
    import torch.multiprocessing as mp
    from rank import all_reduce

    def rank_main(rank, init_method):
        assert settings.torch.backends.cuda.matmul.allow_tf32
        all_reduce(rank, init_method)

    def test_spawn(tmp_path):
        mp.spawn(rank_main, [f"file://{tmp_path}/store"], nprocs=2)
"""
SETTINGS = {
    "rank.py": RANK,
    "settings.py": """
        import os
        import torch
        torch.backends.cuda.matmul.allow_tf32 = True
        os.environ["TORCH_LOGS_FORMAT"] = "%(message)s"  # which torch has read on import
    """,
    **{f"test_{number:02}.py": ONE_SPAWN for number in range(12)},
}
TRIVIAL = "import torch\n" + "".join(
    f"def test_{n}():\n    assert torch.ones({n}).sum() == {n}\n" for n in range(3)
)
LONG = "import pytest\n@pytest.mark.parametrize('n', range(20_000))\ndef test_n(n):\n    assert n >= 0\n"
# The files, and how many times faster than pytest we should be.
SHAPES = {
    "library": (LIBRARY, 5),
    "forkserver": (FORKSERVER, 4),
    "torchrun": (TORCHRUN, 4),
    "drivers": (DRIVERS, 4),
    "12-files": (SETTINGS, 4),
    "100-files": ({f"test_{number:03}.py": TRIVIAL for number in range(100)}, 1 / 1.5),
    "20000-tests": ({"test_long.py": LONG}, 1 / 1.5),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for name in args.shapes:
        files, target = SHAPES[name]
        with tempfile.TemporaryDirectory() as folder:
            for path, text in {**files, "pytest.ini": "[pytest]\n"}.items():
                Path(folder, path).parent.mkdir(exist_ok=True)
                Path(folder, path).write_text(textwrap.dedent(text))
            theirs, ours = compare(name, Suite(Path(folder), ["."]), args.rounds)
        assert set(ours.verdicts.values()) == {"passed"}, ours.output
        ratio = theirs.wall / ours.wall
        figure = (
            f"{ratio:.1f}x faster (target {target})"
            if target > 1
            else f"{1 / ratio:.2f}x its time (target 1.5)"
        )
        print(
            f"{name:12} pytest {theirs.wall:6.2f} s  ci-lib {ours.wall:6.2f} s  {figure}"
            f"{'' if ratio >= target else '  MISSED'}  (CPU: {theirs.cpu:.1f} s, {ours.cpu:.1f} s)",
            flush=True,
        )


if __name__ == "__main__":
    main()

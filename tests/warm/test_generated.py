"""Generated programs see the same under ci-lib as under plain pytest, whatever their libraries do on import."""

import shutil

import pytest

from tests.warm.generated_libraries import generate

pytestmark = pytest.mark.slow

QUICK, MANY = (0, 3, 18), 100
FILES = ("test_a.py", "test_b.py")


def observe(project, seed, run):
    shutil.rmtree(project.folder)
    for path, text in generate(seed).items():
        project.write(path, text)
    for name in ("COUNTS", "IMPORTS"):
        (project.folder / name).mkdir()
    project.write("UNIQUE", "")
    project.env.update({name: str(project.folder / name) for name in ("COUNTS", "IMPORTS", "SEEN", "UNIQUE")})
    project.env.update(PYTHONPATH=f"{project.folder}/site-packages:{project.folder}", PYTHONUNBUFFERED="1")
    project.env.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONDONTWRITEBYTECODE="1")
    ran = run()
    assert (ran.code, "runs again" in ran.output) == (0, False)
    unique = (project.folder / "UNIQUE").read_text().splitlines()
    assert len(set(unique)) == len(unique)
    return (project.folder / "SEEN").read_text().splitlines(), len(list(project.folder.glob("IMPORTS/*")))


@pytest.mark.parametrize(
    "seed",
    [seed if seed in QUICK else pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(MANY)],
)
def test_warm_is_as_cold(project, seed):
    theirs, cold_imports = observe(project, seed, lambda: project.run_pytest(*FILES))
    ours, imports = observe(project, seed, lambda: project.run("test", *FILES))
    assert ours == theirs
    assert imports < cold_imports or seed not in QUICK, "this seed would pass without a single snapshot"

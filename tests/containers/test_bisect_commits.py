"""`ci-lib bisect` among commits, in an image."""

import pytest

from tests.containers.lab import OLD_STACK, write_pipeline
from tests.host.test_bisect import BAD, GOOD, TEST, history

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]


def test_a_copy_of_the_project_in_the_image_is_refused(project):
    project.write("image/lab.py", BAD)
    project.write("image/Dockerfile", f"FROM {OLD_STACK}\nCOPY lab.py /old/lib/python3.9/site-packages/")
    write_pipeline(project, {"context": "image"}, tests="test_a.py")
    commits = history(project, [GOOD, BAD], "python/lab.py", tracked=["image"])
    ran = project.call("bisect", TEST, "--good", commits[0], "--suite", "s", "--matrix", "m")
    assert (ran.code, f"trial of {commits[0][:12]} ran /old/lib" in ran.output) == (2, True)

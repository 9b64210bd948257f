"""Building, checking, pushing and pulling small images on a real engine and a real registry."""

import base64
import contextlib
import functools
import hashlib
import http.server
import json
import os
import threading

import pytest

from tests.containers.lab import IS_PODMAN, Relay, write_pipeline
from tests.support import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]

RUN = ("run", "s", "--matrix", "m")
BUILD = ("build", "s", "--matrix", "m")
START = "ARG BASE_REGISTRY\nFROM ${BASE_REGISTRY}library/python:3.11-slim\n"


def write_image(project, rest, axes=None, command="true", **top):
    """With a mark, so that no test finds the image of another."""
    project.write("image/Dockerfile", f"{START}{rest}\n# {os.urandom(8).hex()}\n")
    write_pipeline(project, {"context": "image"}, axes, top, command=command)


def built(ran):
    assert ran.code == 0
    return [line.removeprefix("ready: ") for line in ran.output.splitlines() if line.startswith("ready: ")]


def test_a_job_builds_on_demand_once_and_again_when_a_byte_changes(project):
    project.write("image/word", "a")
    write_image(project, "COPY word /word", {"OWN": [1, 2]}, command="cmp /word image/word")
    ran = project.call(*RUN)
    assert (ran.code, ran.output.count("building ci-lib-own:")) == (0, 1)
    assert "building" not in project.call(*BUILD).output
    project.write("image/word", "b")
    ran = project.call(*RUN, "--cell", "OWN=1")
    assert (ran.code, ran.output.count("building ci-lib-own:")) == (0, 1)


def test_a_pushed_image_is_pulled_and_not_built(project, lab):
    # From nothing, since compressing even the base takes a while.
    project.write("image/Dockerfile", f"FROM scratch\nCOPY Dockerfile /{os.urandom(4).hex()}\n")
    write_pipeline(project, {"context": "image"}, top={"registry": "overruled.invalid"}, command="true")
    env = {"CI_LIB_REGISTRY": f"{lab.registry}/team"}
    (remote,) = built(project.call(*BUILD, "--push", env=env))
    local = remote.removeprefix(f"{lab.registry}/team/")
    lab.api.remove_image(remote)
    lab.api.remove_image(local)
    assert project.call(*BUILD, "--push", env=env).output == f"ready: {remote}\n"
    assert not lab.tags(local)
    if IS_PODMAN:  # it has pulled the image to look for it
        lab.api.remove_image(remote)
    ran = project.call(*BUILD, env=env)
    assert built(ran) == [local]
    assert f"pulling {remote}" in ran.output
    assert "building" not in ran.output


def test_a_job_pulls_what_was_pushed_and_deleted(project, lab):
    write_image(project, "RUN echo $$ > /mark", command="test -f /mark", registry=lab.registry)
    (remote,) = built(project.call(*BUILD, "--push"))
    lab.api.remove_image(remote)
    lab.api.remove_image(remote.removeprefix(f"{lab.registry}/"))
    ran = project.call(*RUN)
    assert ran.code == 0
    assert f"pulling {remote}" in ran.output
    assert "building" not in ran.output


def test_an_image_that_is_not_its_cell_is_not_kept(project, lab):
    write_image(project, "ARG PYTHON\nRUN true", {"python": "3.12"})
    ran = project.call(*RUN)
    assert ran.code == 3
    assert "the cell says python 3.12, found" in ran.cases["(job)"].message
    assert not lab.tags("ci-lib-own:py3.12")


def test_buildkit_goes_through_the_docker_command(project):
    project.write("image/word", "a")
    write_image(project, "RUN --mount=source=word,target=/w cp /w /word", command="cmp /word image/word")
    env = {
        "PATH": "/usr/bin:/bin",
        "CI_LIB_BUILD_NETWORK": "none",
    }  # the engine's own client; it has no bridge
    assert project.call(*RUN, env=env).code == 0
    project.write("image/word", "b")
    ran = project.call(*BUILD, env={"PATH": "/nowhere"})
    assert (ran.code, "needs BuildKit" in ran.output) == ((0, False) if IS_PODMAN else (2, True))


def test_a_failed_build_shows_its_last_lines(project):
    write_image(project, "RUN echo the $((6 * 7))nd reason; exit 1")
    ran = project.call(*RUN)
    assert (ran.code, ran.outcomes) == (3, {"(job)": "error"})
    assert "could not build" in ran.cases["(job)"].message
    assert "the 42nd reason" in ran.cases["(job)"].text


def test_a_failed_pull_is_the_job_s_error(project, lab):
    write_pipeline(project, f"{lab.registry}/absent:1", command="true")
    ran = project.call(*RUN)
    assert (ran.code, ran.outcomes) == (3, {"(job)": "error"})
    assert f"could not pull {lab.registry}/absent:1" in ran.cases["(job)"].message


@pytest.mark.skipif(IS_PODMAN, reason="Podman cannot tell a failed pull from an image that no registry has")
def test_an_error_inside_a_pull_fails_although_the_old_image_is_there(project, lab):
    write_pipeline(project, "old:1", command="true")
    answers = {
        "/images/old:1/json": {"RepoDigests": ["old@sha256:0"]},
        "/distribution/old:1/json": {"Descriptor": {}},
        "/images/create": {"errorDetail": {"message": "no space"}},
    }
    with Relay(lab, answers) as relay:
        ran = project.call(*BUILD, env=relay.env)
    assert ran.code == 3
    assert "could not pull old:1: no space" in ran.output


def test_an_image_that_was_loaded_by_hand_is_used(project, lab):
    name = f"{lab.registry}/by-hand:1"
    lab.api.tag(lab.base, *name.rsplit(":", 1))
    write_pipeline(project, name, command="true")
    assert built(project.call(*BUILD)) == [name]
    # As the containerd store describes it.
    with Relay(lab, {f"/images/{name}/json": {"RepoDigests": ["by-hand@sha256:0"]}}) as relay:
        ran = project.call(*BUILD, env=relay.env)
    assert built(ran) == [name]
    assert "keeping the engine's own" in ran.output


@pytest.mark.parametrize(
    ("torch", "complaint"),
    [("2.12.0+cu130'\\ncuda = '13.0", "is a CUDA build"), ("2.11.0+cpu", "is not built for torch 2.11.0")],
    ids=["cuda", "other-release"],
)
def test_an_image_whose_torch_npu_cannot_load_is_not_kept(project, lab, torch, complaint):
    for package, version in (("torch", torch.replace("\\n", "\n")), ("torch_npu", "2.12.0")):
        project.write(f"image/site/{package}/__init__.py", "")
        project.write(f"image/site/{package}/version.py", f"__version__ = '{version}'")
    write_image(project, "ARG TORCH_NPU\nCOPY site /site\nENV PYTHONPATH=/site", {"torch_npu": "2.12.0"})
    ran = project.call(*BUILD)
    assert ran.code == 3
    assert complaint in ran.output
    assert not lab.tags("ci-lib-own:npu2.12.0")


def test_a_shell_and_python_are_enough_and_the_user_has_a_passwd_entry(project, lab):
    only = "RUN find /usr/bin /usr/sbin ! -type d ! -name sh ! -name dash ! -name 'python3*' -delete"
    check = "import grp, os, pwd; assert pwd.getpwuid(os.getuid()).pw_dir == os.environ['HOME']"
    project.write("image/Dockerfile", f"{START}{only}\n")
    command = f'echo > made/more && python3 -c "{check}; grp.getgrgid(os.getgid())"'
    setup = "python3 -c \"import os; os.mkdir('made')\""
    write_pipeline(project, {"context": "image"}, {"python": "3.11"}, command=command, setup=setup)
    assert lab.run_as_ordinary_user(project, *RUN)[1].returncode == 0


def test_clean_removes_only_our_own_unused_tags(project, lab):
    tags = []
    for _ in range(3):
        write_image(project, "RUN true", workflows={"w": {"stages": {"a": [{"suite": "s", "matrix": "m"}]}}})
        tags += built(project.call(*BUILD))
    unused, shared, current = tags
    lab.api.tag(shared, "theirs", "1")
    ours = set(lab.tags("")) - {*tags, "theirs:1"}
    assert "Nothing has been unused" in project.call("clean", "--yes").output
    shown = project.call("clean", "--days", "0").output
    assert (unused in shown, shared in shown, current in shown) == (True, True, False)
    assert set(tags) <= set(lab.tags("ci-lib-own"))

    # The other tests' images stay, since a container has them.
    keeping = [lab.api.create_container(tag, "true") for tag in ours if "ci-lib-" in tag]
    try:
        assert project.call("clean", "--days", "0", "--yes").code == 0
    finally:
        for container in keeping:
            lab.api.remove_container(container)
    assert set(lab.tags("")) == {*ours, "theirs:1", current}


@pytest.mark.skipif(IS_PODMAN, reason="the stand-in for buildctl needs Docker's BuildKit")
def test_with_no_daemon_buildkit_checks_and_pushes(project, lab):
    (project.scratch / "buildctl").symlink_to(REPOSITORY / "tests/containers/buildctl.py")
    env = {"BUILDKIT_HOST": lab.address, "DOCKER_HOST": "unix:///none", "PATH": f"{project.scratch}:/usr/bin"}
    write_image(project, "ARG PYTHON\nRUN echo > /mark", {"python": "3.12"}, registry=lab.registry)
    ran = project.call(*BUILD, "--push", env=env)
    assert (ran.code, "the cell says python 3.12, found" in ran.output) == (3, True)

    command = "test -f /mark -a ! -e /.ci-lib"
    write_image(project, "ARG PYTHON\nRUN echo > /mark", {"python": "3.11"}, command, registry=lab.registry)
    (remote,) = built(project.call(*BUILD, "--push", env=env))
    assert project.call(*BUILD, "--push", env=env).output == f"ready: {remote}\n"
    ran = project.call(*RUN)
    assert (ran.code, f"pulling {remote}" in ran.output) == (0, True)


def test_a_refused_push_fails(project):
    write_image(project, "")
    with serving(Refusing) as port:
        ran = project.call(*BUILD, "--push", env={"CI_LIB_REGISTRY": f"127.0.0.1:{port}"})
    assert ran.code == 3
    assert "could not push" in ran.output
    assert "ready" not in ran.output


def test_a_lab_s_index_is_used_and_its_password_is_nowhere(project, lab):
    install = (
        "ARG PIP_INDEX_URL PIP_CERT\nCOPY . /context\nWORKDIR /context\n"
        "RUN echo $PIP_INDEX_URL && grep -q bundle $PIP_CERT && python3 -m venv /venv"
        " && /venv/bin/pip install iniconfig\n"
    )
    write_image(
        project,
        f"{install}FROM ${{BASE_REGISTRY}}library/python:3.11-slim\nCOPY --from=0 /venv /venv",
        command="/venv/bin/python -c 'import iniconfig'",
    )
    with serving(functools.partial(Index, directory=project.env["PIP_FIND_LINKS"])) as port:
        env = {
            "PIP_INDEX_URL": f"http://me:hunter2@127.0.0.1:{port}/simple",
            "PIP_CERT": str(project.write("ca.pem", "a bundle")),
            "CI_LIB_BUILD_NETWORK": "host",
        }
        ran = project.run(*RUN, env=env)
    assert ran.code == 0
    assert "http://****@127.0.0.1" in ran.output
    written = [path.read_text() for path in project.folder.glob("ci-results/*/*/*.*")]
    assert "hunter2" not in json.dumps([ran.output, written, histories(lab)])


@pytest.mark.skipif(IS_PODMAN, reason="it needs Docker's BuildKit")
@pytest.mark.parametrize("tool", ["buildctl", "docker"])
def test_buildkit_s_steps_get_a_login_that_is_on_no_command_line(project, lab, tool):
    real = {"buildctl": REPOSITORY / "tests/containers/buildctl.py", "docker": "/usr/bin/docker"}[tool]
    project.write(f"bin/{tool}", f'#!/bin/sh\necho "$@" >>$SCRATCH/words\nexec {real} "$@"').chmod(0o755)
    # A digest, since the steps' own text is in the history.
    index, proxy = "http://me:hunter2'$x@mirror.invalid/simple", "me:hunter3@proxy.invalid:1"
    digest = hashlib.md5(f"{index} {proxy}\n".encode()).hexdigest()
    check = f"echo $PIP_INDEX_URL $HTTP_PROXY | md5sum | grep {digest}"
    steps = ["ARG PIP_INDEX_URL", f"RUN --mount=type=tmpfs,target=/t \\\n  {check}", "USER 4321"]
    steps += [f"RUN {json.dumps(['sh', '-c', check])}", f"FROM {lab.base}", 'RUN test -z "$PIP_INDEX_URL"']
    steps += ["FROM scratch", "COPY --from=0 /etc/passwd /0", "COPY --from=1 /etc/passwd /1"]  # quick to push
    write_image(project, "\n".join(steps), registry=lab.registry)
    env = {"PIP_INDEX_URL": index, "HTTP_PROXY": proxy, "PATH": f"{project.folder}/bin:/usr/bin"}
    env["CI_LIB_BUILD_NETWORK"] = "none"
    ran = project.run(
        *BUILD, "--push", env={**env, "BUILDKIT_HOST": lab.address if tool == "buildctl" else ""}
    )
    words = (project.scratch / "words").read_text()
    assert (ran.code, "PIP_INDEX_URL=http://mirror.invalid/simple" in words) == (0, True)
    assert "hunter" not in json.dumps([ran.output, words, histories(lab), lab.api.df()])


def test_an_image_whose_history_shows_a_password_is_not_kept(project, lab):
    write_image(project, "ARG PIP_INDEX_URL\nRUN true")
    ran = project.call(*BUILD, env={"PIP_INDEX_URL": "http://me:hunter2@127.0.0.1:1/simple"})
    assert ran.code == 2
    assert "only in an earlier stage" in ran.output
    assert "hunter2" not in json.dumps([ran.output, histories(lab)])


def histories(lab):
    return [lab.api.history(image) for image in lab.api.images(all=True, quiet=True)]


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403 if self.path != "/v2/" else 200)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


class Index(http.server.SimpleHTTPRequestHandler):
    """Every project's page lists all of the wheels."""

    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:hunter2').decode()}":
            return self.send_error(401)
        self.path = "/" + self.path.rpartition("/")[2]
        return super().do_GET()


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()

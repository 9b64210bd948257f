"""How generated pipelines carry the record of passes."""

import argparse
import http.server
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from ci_lib.cli import github, gitlab
from tests.platforms.github.test_workflows import actionlint
from tests.support import REPOSITORY


@pytest.fixture(autouse=True)
def _pipeline(repository):
    [text] = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/speed.md").read_text(), re.DOTALL)
    Path("pipelines/ci.yml").write_text(text)


class Artifacts(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        wanted = "/projects/7/jobs/artifacts/release%2Fnext/raw/ci-report/passes.sqlite?job=nightly%2Freport"
        self.send_response(200 if (self.path, self.headers["JOB-TOKEN"]) == (wanted, "token") else 404)
        self.end_headers()
        self.wfile.write(b"the record")


def test_on_gitlab_a_merge_request_downloads_the_default_branchs_record():
    gitlab.run(argparse.Namespace(file="pipelines", check=False, output=None))
    jobs = YAML(typ="safe").load(Path(".gitlab-ci.yml"))
    with http.server.HTTPServer(("127.0.0.1", 0), Artifacts) as server:
        threading.Thread(target=server.serve_forever).start()
        env = {"CI_API_V4_URL": f"http://127.0.0.1:{server.server_port}", "PATH": os.environ["PATH"]}
        env.update(CI_PROJECT_ID="7", CI_JOB_TOKEN="token", CI_DEFAULT_BRANCH="release/next")
        subprocess.run(["sh", "-ec", "\n".join(jobs["review/previous"]["script"])], env=env, check=False)
        server.shutdown()
    assert Path("ci-previous/passes.sqlite").read_text() == "the record"
    assert jobs["review/unit"]["needs"] == [{"job": "review/previous"}]
    assert "--affected $(test -f ci-previous/passes.sqlite" in jobs["review/unit"]["script"][-1]
    assert "--audit-affected" in jobs["nightly/unit"]["script"][-1]
    assert all(cache["key"].endswith("$CI_COMMIT_REF_SLUG") for cache in jobs["review/report"]["cache"])


def test_on_github_the_workflows_share_one_cache():
    github.run(argparse.Namespace(file="pipelines", check=False))
    actionlint()
    for file in Path(".github/workflows").iterdir():
        assert file.read_text().count("ci-lib.passes-run$") == 2

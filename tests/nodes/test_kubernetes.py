"""A real API server, in a network of its own. It has no kubelet, so no pod runs: the tests say what became of them."""

import contextlib
import json
import re
import shutil
import signal
import subprocess

import pytest

from ci_lib.nodes.clusters.kubernetes import why_not_ready
from tests.nodes.hosts import Hosts
from tests.support import REPOSITORY, missing, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

EXAMPLE = re.search(r"```yaml\n(version: 1.*?)```", (REPOSITORY / "docs/nodes.md").read_text(), re.DOTALL)[1]
DAEMONS = (
    "etcd --data-dir=etcd --unsafe-no-fsync",
    "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=users.csv "
    "--bind-address=127.0.0.1 --advertise-address=10.77.0.1 --endpoint-reconciler-type=none "
    "--service-account-issuer=https://test --service-account-key-file=key --service-account-signing-key-file=key "
    "--disable-admission-plugins=ServiceAccount",
    "kube-controller-manager --kubeconfig=config --controllers=job,garbagecollector "
    "--leader-elect=false --secure-port=0",
)


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    if not shutil.which("kube-apiserver"):
        missing("kube-apiserver, which `source .ci/tools` installs")
    with contextlib.ExitStack() as stack:
        [host] = Hosts(tmp_path_factory.mktemp("kubernetes"), 1, stack).isolate()
        host.env.update(KUBECONFIG=str(host.scratch / "config"), HOME=str(host.scratch))
        host.shell(
            """
            cd "$SCRATCH"; openssl genrsa -out key 2048; echo t,admin,1,system:masters > users.csv
            kubectl config set-cluster c --server=https://127.0.0.1:6443 --insecure-skip-tls-verify
            kubectl config set-credentials u --token=t
            kubectl config set-context x --cluster=c --user=u --namespace=ci; kubectl config use-context x
            """
        )
        for daemon in DAEMONS:
            log = stack.enter_context((host.scratch / f"{daemon.split()[0]}.log").open("w"))
            command = [*host.enter, "env", f"--chdir={host.scratch}", *daemon.split()]
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            if daemon.startswith("kube-apiserver"):
                wait_until(
                    lambda: host.shell("kubectl create namespace ci 2>/dev/null || true"), "the API server"
                )
        host.write("tests/e2e/test_a.py", "")
        yield host


def get(laptop, kind):
    return json.loads(laptop.shell(f"kubectl get {kind} --output=json"))["items"]


def submit(laptop, pipeline=EXAMPLE):
    laptop.write("pipelines/ci.yml", pipeline)
    return laptop.start("run", "two-hosts", "--cell", "device=A3", env={"HF_TOKEN": "the-callers-secret"})


def pods_of(laptop, process):
    wait_until(lambda: "is waiting" in process.log.read_text() or process.poll() is not None)
    assert process.poll() is None, process.log.read_text()
    return get(laptop, "pods")


def set_status(laptop, pod, state, **status):
    container = {
        "name": "ci-lib",
        "image": "i",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": state,
    }
    patch = json.dumps({"status": {**status, "containerStatuses": [container]}})
    laptop.shell(
        f"kubectl patch pod {pod['metadata']['name']} --subresource=status --patch-file=/dev/stdin",
        input=patch,
    )


@pytest.fixture(autouse=True)
def _leaves_nothing(laptop):
    yield
    assert not get(laptop, "jobs")
    wait_until(lambda: not get(laptop, "pods"), "the pods to be deleted")


def test_the_manuals_job_is_accepted_and_cancelling_deletes_it(laptop):
    process = submit(laptop)
    pods = pods_of(laptop, process)
    [job] = get(laptop, "jobs")
    assert (job["spec"]["completionMode"], job["spec"]["completions"], len(pods)) == ("Indexed", 2, 2)
    [container] = pods[0]["spec"]["containers"]
    assert container["resources"]["limits"] == {"huawei.com/ascend-1980": "16"}
    assert re.fullmatch(r"registry.example.com/ci/\S+", container["image"])
    assert "JOB_COMPLETION_INDEX" in [variable["name"] for variable in container["env"]]
    assert "the-callers-secret" not in json.dumps(job)
    process.send_signal(signal.SIGTERM)
    assert laptop.finish(process).code == 143


def test_a_slip_in_the_pod_is_a_usage_error(laptop):
    ran = laptop.finish(submit(laptop, EXAMPLE.replace("resources:", "resource:")))
    assert (ran.code, "resource" in ran.output, "Check the cluster's `pod`" in ran.output) == (2, True, True)


def test_an_image_that_cannot_be_pulled_names_its_node(laptop):
    process = submit(laptop)
    [pod] = [pod for pod in pods_of(laptop, process) if re.search(r"-1-\w+$", pod["metadata"]["name"])]
    set_status(laptop, pod, {"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}})
    ran = laptop.finish(process)
    assert ran.code == 3
    assert re.search(r"node 1 \(pod \S+\) did not start: ImagePullBackOff: no such image", ran.output)


def test_running_pods_are_attached_to(laptop):
    process = submit(laptop)
    for number, pod in enumerate(pods_of(laptop, process)):
        assert "is waiting" in why_not_ready([pod], 1)
        set_status(laptop, pod, {"running": {}}, phase="Running", podIP=f"10.77.1.{number + 1}")
    ran = laptop.finish(process)
    assert (ran.code, "does not have a host assigned" in ran.output) == (3, True)  # the API server's answer

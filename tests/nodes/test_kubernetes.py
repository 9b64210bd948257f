"""A real API server, in a network of its own. It has no kubelet, so no pod runs: the tests say what became of them."""

import contextlib
import json
import re
import shutil
import signal
import subprocess

import pytest

from ci_lib.nodes.clusters.pods import progress_of
from tests.nodes.hosts import Hosts
from tests.support import PATIENCE, REPOSITORY, missing, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

EXAMPLE = re.search(r"```yaml\n(version: 1.*?)```", (REPOSITORY / "docs/nodes.md").read_text(), re.DOTALL)[1]
# What the manual tells an administrator to allow. The submitter has nothing more.
ROLES = {"jobs": "create,get,patch,delete", "pods": "get,list", "events": "list", "pods/attach": "create"}
QUICK = {"CI_LIB_ANSWER_TIMEOUT": "2"}  # all timers are multiples of it
DAEMONS = (
    "etcd --data-dir=etcd --unsafe-no-fsync",
    "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=users.csv "
    "--bind-address=127.0.0.1 --advertise-address=10.77.0.1 --endpoint-reconciler-type=none "
    "--service-account-issuer=https://test --service-account-key-file=key --service-account-signing-key-file=key "
    "--disable-admission-plugins=ServiceAccount --authorization-mode=RBAC",
    "kube-controller-manager --kubeconfig=config --controllers=job,garbagecollector,resourcequota "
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
            echo s,submitter,2 >> users.csv; echo o,old,3 >> users.csv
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
        for number, (resource, verbs) in enumerate(ROLES.items()):
            host.shell(f"kubectl create role r{number} --resource={resource} --verb={verbs}")
            host.shell(f"kubectl create rolebinding r{number} --role=r{number} --user=submitter")
        host.shell("kubectl create role old --resource=jobs --verb=create,delete")
        host.shell("kubectl create rolebinding old --role=old --user=old")
        host.write("tests/e2e/test_a.py", "")
        yield host


def get(laptop, kind):
    return json.loads(laptop.shell(f"kubectl get {kind} --output=json"))["items"]


def submit(laptop, pipeline=EXAMPLE, token="s", **env):
    laptop.write("pipelines/ci.yml", pipeline.replace("--namespace=ci", f"--namespace=ci --token={token}"))
    return laptop.start(
        "run", "two-hosts", "--cell", "device=A3", env={"HF_TOKEN": "the-callers-secret", **env}
    )


def wait_for_text(process, text):
    wait_until(lambda: text in process.log.read_text() or process.poll() is not None, text)
    assert process.poll() is None, process.log.read_text()


def cancel(laptop, process):
    process.send_signal(signal.SIGTERM)
    assert laptop.finish(process).code == 143


@contextlib.contextmanager
def quota(laptop, chips):
    laptop.shell(f"kubectl create quota chips --hard=requests.huawei.com/ascend-1980={chips}")
    try:
        wait_until(lambda: get(laptop, "quota")[0]["status"].get("used"), "the quota to be counted")
        yield
    finally:
        laptop.shell("kubectl delete quota chips")


def pods_of(laptop, process):
    wait_for_text(process, "is waiting")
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
    assert job["metadata"]["annotations"]["scheduling.volcano.sh/group-min-member"] == "2"
    annotations = pods[0]["metadata"]["annotations"]
    assert (annotations["huawei.com/schedule_minAvailable"], annotations["sp-block"]) == ("2", "32")
    assert pods[0]["spec"]["schedulerName"] == "volcano"
    assert "the-callers-secret" not in json.dumps(job)
    cancel(laptop, process)


def test_a_killed_submitter_leaves_no_job(laptop):
    process = submit(laptop)
    pods_of(laptop, process)
    process.kill()
    laptop.finish(process)
    wait_until(lambda: not get(laptop, "jobs"), "the Job to be deleted")


def test_the_cluster_ends_the_job_of_a_submitter_whose_machine_is_gone(laptop):
    process = submit(laptop, **QUICK)
    pods_of(laptop, process)
    first = get(laptop, "jobs")[0]["spec"]["activeDeadlineSeconds"]
    wait_until(
        lambda: get(laptop, "jobs")[0]["spec"]["activeDeadlineSeconds"] > first, "the lease to be renewed"
    )
    process.send_signal(signal.SIGSTOP)  # it now neither renews nor deletes
    watch = "kubectl wait job --all --for=jsonpath={.status.conditions[0].reason}=DeadlineExceeded"
    laptop.shell(f"{watch} --timeout={PATIENCE}s")
    wait_until(lambda: not get(laptop, "pods"), "the pods to be deleted")
    process.send_signal(signal.SIGCONT)
    ran = laptop.finish(process)
    assert (ran.code, "DeadlineExceeded" in ran.output) == (3, True)


def test_a_job_that_gets_half_of_its_nodes_gives_them_back(laptop):
    process = submit(laptop, **QUICK)
    name = pods_of(laptop, process)[0]["metadata"]["name"]
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": {"name": "npu1"}}
    laptop.shell("kubectl create --filename=-", input=json.dumps(binding))  # as a scheduler does
    wait_until(lambda: process.log.read_text().count("made the Job") == 2, "a new Job")
    [job] = get(laptop, "jobs")
    assert not name.startswith(job["metadata"]["name"])
    laptop.shell(f"kubectl delete pod {name} --force --ignore-not-found")  # as its kubelet would confirm
    cancel(laptop, process)


def test_a_quota_that_is_too_small_is_a_usage_error(laptop):
    with quota(laptop, 16):
        ran = laptop.finish(submit(laptop))
    assert (ran.code, "exceeded quota: chips" in ran.output) == (2, True)


def test_a_quota_that_others_are_using_is_waited_for(laptop):
    with quota(laptop, 32):
        other = submit(laptop)
        pods_of(laptop, other)
        process = submit(laptop)
        wait_for_text(process, "0 of 2 pods have been made: exceeded quota: chips")
        cancel(laptop, other)
        pods_of(laptop, process)
        cancel(laptop, process)


def test_pod_security_is_a_usage_error(laptop):
    laptop.shell("kubectl label namespace ci pod-security.kubernetes.io/enforce=restricted")
    ran = laptop.finish(submit(laptop))
    laptop.shell("kubectl label namespace ci pod-security.kubernetes.io/enforce-")
    assert (ran.code, "violates PodSecurity" in ran.output) == (2, True)


def test_an_account_that_cannot_renew_the_lease_is_told_what_it_needs(laptop):
    ran = laptop.finish(submit(laptop, token="o"))
    assert (ran.code, "must be allowed to create, get, patch and delete jobs" in ran.output) == (2, True)


def test_a_lost_connection_and_a_failed_pull_are_waited_out(laptop):
    process = submit(laptop)
    pod = pods_of(laptop, process)[0]
    config = laptop.scratch / "config"
    working = config.read_text()
    config.write_text(working.replace(":6443", ":6444"))
    wait_for_text(process, "`kubectl get` failed")
    config.write_text(working)
    set_status(laptop, pod, {"waiting": {"reason": "ImagePullBackOff", "message": "the registry is busy"}})
    wait_for_text(process, "is waiting: ImagePullBackOff: the registry is busy")
    cancel(laptop, process)


def test_a_slip_in_the_pod_is_a_usage_error(laptop):
    ran = laptop.finish(submit(laptop, EXAMPLE.replace("resources:", "resource:")))
    assert (ran.code, "resource" in ran.output, "Check the cluster's `pod`" in ran.output) == (2, True, True)


def test_an_image_that_can_never_be_pulled_names_its_node(laptop):
    process = submit(laptop)
    [pod] = [pod for pod in pods_of(laptop, process) if re.search(r"-1-\w+$", pod["metadata"]["name"])]
    set_status(laptop, pod, {"waiting": {"reason": "InvalidImageName", "message": "no such image"}})
    ran = laptop.finish(process)
    assert ran.code == 3
    assert re.search(r"node 1 \(pod \S+\) did not start: InvalidImageName: no such image", ran.output)


def test_running_pods_are_attached_to(laptop):
    process = submit(laptop)
    for number, pod in enumerate(pods_of(laptop, process)):
        assert "is waiting" in progress_of([pod], 1).why_waiting
        set_status(laptop, pod, {"running": {}}, phase="Running", podIP=f"10.77.1.{number + 1}")
    ran = laptop.finish(process)
    assert (ran.code, "does not have a host assigned" in ran.output) == (3, True)  # the API server's answer

"""How long a Job's pods are waited for. The messages have the form of Kubernetes' own."""

import pytest

from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.nodes.clusters.pods import Patience, Progress, progress_of, why_missing

JOB = {"spec": {}, "status": {}}
PULLING = Progress("waiting", pull_failure="node 1 did not start")
HALF = Progress("waiting", is_partly_placed=True)


def refused(text):
    return [{"message": f'Error creating: pods "j-0-x" is forbidden: {text}', "lastTimestamp": "2"}]


def quota(requested, limit):
    return f"exceeded quota: q, requested: {requested}, used: requests.cpu=9, limited: {limit}"


@pytest.mark.parametrize(
    "text",
    [
        quota("requests.cpu=8", "requests.cpu=16"),
        quota("requests.cpu=500m", "requests.cpu=16"),
        "status unknown for quota: q, resources: requests.cpu",
    ],
)
def test_a_refusal_that_may_pass_is_shown(text):
    assert why_missing(JOB, refused(text), 2) == text


@pytest.mark.parametrize(
    "text",
    [
        quota("pods=1,requests.cpu=9", "pods=9,requests.cpu=16"),
        "failed quota: q: must specify limits.cpu for: ci-lib",
        "maximum cpu usage per Container is 2, but limit is 8",
    ],
)
def test_a_refusal_that_will_stay_ends_the_wait(text):
    with pytest.raises(UsageError, match=text):
        why_missing(JOB, refused(text), 2)


def test_a_queue_and_a_failing_webhook_are_waited_for_and_a_deleted_job_is_not():
    assert why_missing({"spec": {"suspend": True}}, [], 2) == "the Job is in a queue"
    webhook = {
        "message": "Error creating: Internal error occurred: failed calling webhook",
        "lastTimestamp": "3",
    }
    assert why_missing(JOB, [webhook, *refused("an older one")], 2) == webhook["message"]
    with pytest.raises(InfrastructureError, match="was deleted"):
        why_missing(None, [], 2)


@pytest.mark.parametrize("reason", ["ErrImagePull", "ImagePullBackOff"])
def test_a_failed_pull_is_noticed(reason):
    status = {"containerStatuses": [{"name": "ci-lib", "state": {"waiting": {"reason": reason}}}]}
    pod = {"metadata": {"name": "p"}, "spec": {"nodeName": "n"}, "status": status}
    assert progress_of([pod], 1).pull_failure == f"node 0 (pod p) did not start: {reason}"


def test_a_pull_may_fail_for_a_while():
    patience = Patience(pull_seconds=300, placing_seconds=120)
    for now, progress in ((0, PULLING), (200, Progress("waiting")), (400, PULLING), (700, PULLING)):
        assert not patience.should_start_again(progress, now)
    with pytest.raises(InfrastructureError, match="node 1 did not start"):
        patience.should_start_again(PULLING, 701)


def test_only_a_job_that_holds_nodes_starts_again():
    patience = Patience(pull_seconds=300, placing_seconds=120)
    history = ((0, Progress("waiting")), (900, Progress("waiting")), (901, HALF), (1021, HALF), (1022, HALF))
    assert [now for now, progress in history if patience.should_start_again(progress, now)] == [1022]

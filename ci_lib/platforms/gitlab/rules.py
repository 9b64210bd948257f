"""In which of GitLab's pipelines a job exists."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ci_lib.platforms.conditions import Condition, globs

_TRIGGERS = {
    "merge_request": '$CI_PIPELINE_SOURCE == "merge_request_event"',
    # Schedules and manual pipelines have a branch or a tag too, hence the source.
    "default_branch": '($CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH)',
    "tag": '($CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_TAG)',
    "schedule": '$CI_PIPELINE_SOURCE == "schedule"',
    "manual": '$CI_PIPELINE_SOURCE == "web"',
}
_WHEN = {"failure": "on_failure", "always": "always"}


def triggered(when: Sequence[str], choosable_as: str = "") -> str:
    """Return an expression that is true in the pipelines that run a workflow."""
    triggers = " || ".join(_TRIGGERS[trigger] for trigger in when)
    if not choosable_as:
        return triggers
    return f'({triggers}) && ($CI_LIB_WORKFLOW == null || $CI_LIB_WORKFLOW == "{choosable_as}")'


def rules(workflow: str, condition: Condition, when: str = "success") -> list[object]:
    terms = [" || ".join(f"${name}" for name in condition.switches)]
    if condition.label:
        label = re.sub(r"[!-/:-@\[-^`{-~]", lambda found: f"\\x{ord(found[0]):02x}", condition.label)
        terms.append(f"$CI_MERGE_REQUEST_ID == null || $CI_MERGE_REQUEST_LABELS =~ /(^|,){label}(,|$)/")
    test = " && ".join(f"({term})" for term in (*terms, workflow) if term) if any(terms) else workflow
    return [{"if": test, "changes": globs(condition.changes) or None, "when": _WHEN.get(when)}]

"""From the graphs of a pipeline's workflows to GitLab's YAML."""

from ci_lib.platforms.gitlab.document import HEADER, generate

__all__ = ["HEADER", "generate"]

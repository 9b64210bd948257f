"""From the plans of a pipeline's workflows to GitLab's YAML."""

from ci_lib.platforms.gitlab.document import HEADER, generate
from ci_lib.platforms.gitlab.placement import ImageTags, arch_of, excuse, is_built, obstacle

__all__ = ["HEADER", "ImageTags", "arch_of", "excuse", "generate", "is_built", "obstacle"]

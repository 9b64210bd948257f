"""From the graphs of a pipeline's workflows to the workflow files of GitHub Actions."""

from ci_lib.platforms.github.document import FOLDER, HEADER, generate

__all__ = ["FOLDER", "HEADER", "generate"]

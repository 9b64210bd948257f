"""How a launch's ranks find what the test process has left for them."""

FOLDER_VARIABLE = "CI_LIB_LAUNCH"
MODULES_VARIABLE = "CI_LIB_LAUNCH_MODULES"  # the file that says how to import the user's modules


def call_file(folder: str) -> str:
    return f"{folder}/call"


def store_file(folder: str) -> str:
    """The ranks meet in a file, which outlives any of them."""
    return f"{folder}/store"


def result_file(folder: str, rank: int) -> str:
    return f"{folder}/result.{rank}"


def warnings_file(folder: str, rank: int) -> str:
    return f"{folder}/warnings.{rank}"

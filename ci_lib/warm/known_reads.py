"""What common libraries read on import that differs from process to process, and that forks may share all the same.

No rule can tell these reads from harmful ones, since that depends on what the library does with the answer.
Without them, few programs could share more than torch. Our tests check each against the installed release.
"""

# These functions ask for the process's id or the time. Each is given by its module and its name.
FUNCTIONS = {
    ("psutil._pslinux", "<module>"),  # learns which files /proc has for a process
    ("psutil._pslinux", "Process"),
    ("fsspec.spec", "__init__"),  # notes the id, so as to drop its cache after a fork
    ("fsspec.spec", "__call__"),
    # These only look whether there has been a fork, as for each new subclass. Release 4 has moved them.
    *(("filelock._api", name) for name in ("_reset_child_after_fork", "_fork_transition")),
    *(("filelock._core._fork", name) for name in ("ensure_current_process", "fork_transition")),
    ("joblib._multiprocessing_helpers", "<module>"),  # names a trial semaphore, which it removes at once
    # It notes the time for its reports. torch's test harness imports it.
    ("hypothesis.internal.observability", "<module>"),
}
# The import of this module draws examples for its docstrings.
DRAWING_MODULE = "scipy.stats._new_distributions"
# These modules walk over the environment only to find the names that have a prefix.
VARIABLE_PREFIXES = {
    "fsspec.config": "FSSPEC_",
    "tqdm.utils": "TQDM_",
    "hypothesis.internal.observability": "HYPOTHESIS_",
}
# sympy draws from these the order in which it tries its rules, and the first number for its nameless symbols.
GENERATORS = (("sympy.core.random", "_assumptions_rng"), ("sympy.core.symbol", "Dummy._prng"))

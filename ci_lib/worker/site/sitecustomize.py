"""Runs at the start of every Python process under the supervisor, since its folder is on PYTHONPATH.

It makes `ci_lib` importable without exposing what is installed beside it, and brings the process
under its gang's watch. Tests may start any Python at all, so this file keeps to old syntax.
"""

import os
import sys

_SITE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_SITE))


def _load_package():
    from importlib.machinery import PathFinder

    spec = PathFinder.find_spec("ci_lib", [os.path.dirname(_PACKAGE)])
    package = sys.modules["ci_lib"] = type(sys)("ci_lib")
    package.__dict__.update(__spec__=spec, __path__=[_PACKAGE], __file__=_PACKAGE + "/__init__.py")
    spec.loader.exec_module(package)


def _load_hidden_sitecustomize():
    """The environment may have one of its own, which this one stands in front of."""
    sys.path[:] = [entry for entry in sys.path if entry != _SITE]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError:
        sys.modules["sitecustomize"] = ours


if sys.version_info[:2] > (3, 8):  # noqa: UP036
    _load_package()
    if "CI_LIB_EMULATE" in os.environ:
        __import__("ci_lib.emulator.import_hook", fromlist=["install"]).install()
    if "CI_LIB_ORIGINS" in os.environ:
        __import__("ci_lib.worker.origins", fromlist=["watch"]).watch()
    if "CI_LIB_GANG" in os.environ:
        __import__("ci_lib.worker.patches.import_hook", fromlist=["install"]).install()
_load_hidden_sitecustomize()

"""The program of a launched rank. Its imports bring in torch and the user's code, and may come from a snapshot."""

import ci_lib_launched_modules  # type: ignore[import-not-found]  # noqa: F401

from ci_lib.launching import rank

rank.main()

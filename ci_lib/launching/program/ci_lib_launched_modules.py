"""Importing this imports the user's modules. It has no name within `ci_lib`, since no snapshot is made in those."""

from ci_lib.launching import rank

rank.import_modules()

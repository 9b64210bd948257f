"""skipped: not emulated: fatal_import"""

import os

from lacking import caught

caught("fatal_import")
os._exit(1)

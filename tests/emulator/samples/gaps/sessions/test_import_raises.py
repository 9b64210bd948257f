"""skipped: not emulated: on_import"""

from lacking import not_emulated

not_emulated("on_import")

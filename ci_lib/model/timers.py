"""How often ci-lib looks at a gang, and how long a gang must stand still before ci-lib believes it.

Our own tests outwait these timers, so they shorten them all by one factor. A deadline that guards against a slow
machine does not belong here.
"""

import posix  # its `environ` is the one that the process began with, which no test patches

_SCALE = float(posix.environ.get(b"CI_LIB_TEST_TIMER_SCALE", b"1"))

TICK_SECONDS = 0.5 * _SCALE  # between the supervisor's looks at a silent gang
SAMPLE_SECONDS = 0.25 * _SCALE  # between a rank's looks at its own threads
SETTLE_SECONDS = 2.0 * _SCALE  # for which ranks must have stood still before they count as stuck

"""What pytest's options ask the console to show. JUnit and the journal do not follow them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Showing:
    verbosity: int = 0  # -v and -q
    tracebacks: str = "auto"  # --tb
    capture: str = "all"  # --show-capture
    recap: str = "fEs"  # the letters of -r
    is_live: bool = False  # -s, or live logs
    has_colour: bool = True

    @property
    def has_output_of_passes(self) -> bool:
        return "P" in self.recap

    @property
    def needs_each_tests_output(self) -> bool:
        return self.is_live or self.has_output_of_passes

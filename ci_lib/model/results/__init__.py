"""From what processes did to the verdicts on tests and jobs."""

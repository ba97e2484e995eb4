"""The workspace and its run folders."""

KEPT_RUNS = 5  # by promote; here, so that --help can show it without importing anything

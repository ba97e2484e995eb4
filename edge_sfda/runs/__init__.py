"""The workspace and its run folders."""

# Here, so that --help can show them without importing anything.
KEPT_RUNS = 5  # by promote
REFERENCE_DAYS = 400  # a year and a little, so that a season is still known when it returns

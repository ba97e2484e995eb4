"""The `train` job and its recipes."""

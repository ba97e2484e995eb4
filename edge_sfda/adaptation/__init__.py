"""The `adapt` job and its recipes."""

"""The workspace and its run folders."""

"""Folders in the form that a server reads."""

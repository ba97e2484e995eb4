"""Choosing the compute device, and reading its memory."""

"""Handing a run to the camera pipeline."""

"""Ultralytics YOLO. The library is AGPL-3.0, so it is optional, and only imported for its own models."""

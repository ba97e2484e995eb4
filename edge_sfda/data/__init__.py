"""Frames, labels and augmentation."""

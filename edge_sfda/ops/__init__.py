"""Tensor operations shared by training and export."""

"""Choosing between models without labels."""

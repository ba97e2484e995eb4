"""The ideas that recipes are made of, one file each."""

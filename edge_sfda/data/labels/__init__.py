"""Label files, one module for each format."""

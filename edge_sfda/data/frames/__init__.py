"""Finding, decoding and choosing a camera's frames."""

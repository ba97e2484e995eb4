"""The edge-sfda command."""

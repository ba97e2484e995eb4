"""The training loop, the recipes, and the `adapt` and `train` jobs."""

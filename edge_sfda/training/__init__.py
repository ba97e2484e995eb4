"""The `train` job. It learns from labels, on the loop and the bench that `adaptation` has."""

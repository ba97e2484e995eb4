"""The one training loop, and all that keeps a job alive around it."""

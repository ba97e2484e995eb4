"""Running a model on frames, then scoring or drawing what it finds."""

"""The budget, the probe that measures a model, and the plan that fits one to the other."""

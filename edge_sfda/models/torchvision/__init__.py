"""torchvision's detectors, from state dicts."""

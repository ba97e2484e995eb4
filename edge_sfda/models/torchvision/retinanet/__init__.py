"""torchvision's RetinaNet."""

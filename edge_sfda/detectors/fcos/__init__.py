"""torchvision's FCOS."""

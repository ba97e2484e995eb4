"""torchvision's Faster R-CNN."""

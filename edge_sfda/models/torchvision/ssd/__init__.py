"""torchvision's SSD and SSDlite."""

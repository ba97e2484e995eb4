"""What FCOS, RetinaNet and SSD share."""

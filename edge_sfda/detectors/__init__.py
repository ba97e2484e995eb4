"""Model files and detector families. No other package knows how torchvision builds a detector."""

"""Model files and detector families. No other package knows how a library builds a detector."""

"""How matrices are stored: one file for each weight format."""

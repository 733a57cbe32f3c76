"""What every op is made of. It names no op and no weight format."""

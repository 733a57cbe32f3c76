"""The seeded samples behind `hal.testing`."""

"""One file for each op, whose `SUITE` holds its spec maker, its judging and its own checks."""

"""Records and helpers that every other package shares."""

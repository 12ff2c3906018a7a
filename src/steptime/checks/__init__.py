"""Rules that turn priced steps into findings."""

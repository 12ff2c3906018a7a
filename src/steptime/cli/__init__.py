"""The steptime command."""

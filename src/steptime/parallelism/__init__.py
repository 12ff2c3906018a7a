"""Layouts, and the collectives that each strategy issues."""

"""Searching layouts, and scoring predictions against measured runs."""

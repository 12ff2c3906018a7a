"""Kernel time, the timeline of a step and its memory."""

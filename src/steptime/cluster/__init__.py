"""GPUs, measured curves and what a collective costs."""

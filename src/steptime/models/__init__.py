"""Model shapes, and the readers that produce them."""

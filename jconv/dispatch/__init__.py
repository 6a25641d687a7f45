"""Selection of the algorithm that computes each pass."""

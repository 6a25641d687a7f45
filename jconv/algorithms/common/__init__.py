"""Array operations that several algorithms share."""

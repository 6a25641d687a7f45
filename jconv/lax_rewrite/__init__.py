"""Replacement of the lax convolutions in a traced function by jconv's."""

"""One primitive for all three passes, with its rules for each of JAX's transformations."""

# Each of these modules registers its rules when it is imported.
from jconv.primitive import batching, dce, jet, jvp, lowering, transpose  # noqa: F401
from jconv.primitive.definition import bind_pass, conv_p

__all__ = ["bind_pass", "conv_p"]

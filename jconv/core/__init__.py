"""What a convolution means: options, sizes and dtypes, in normal form."""

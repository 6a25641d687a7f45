"""Networks, framework adapters and result storage that the benchmark scripts share."""

"""The parts of `benchmarks.tune_device`, which validates, tunes and times one accelerator."""

"""The parts of `benchmarks/architectures.py`, which holds fxguard against eager runs of third-party models."""

"""Random models, and a brute-force oracle to hold fxguard against. See docs/architecture.md."""

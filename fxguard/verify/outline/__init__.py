"""Compare two large models by the calls that they would make, without making them."""

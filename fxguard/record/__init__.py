"""Run a model once, on real or fake tensors, and write down what it does."""

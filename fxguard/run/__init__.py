"""Run a model once, in isolation, on real or fake tensors, and give a `Trace`."""

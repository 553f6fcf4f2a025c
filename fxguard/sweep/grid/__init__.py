"""Decide every point of the batch and the other axes together. Each set of sizes in here holds points of a `Grid`."""

"""Make a model's inputs at any size, from an example or a loader, and put them on its device."""

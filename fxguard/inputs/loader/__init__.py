"""Read a DataLoader without running the model, and without advancing it."""

"""Keep a run from changing anything of the caller's: the model, its globals, torch's settings and the GPU."""

"""The command line. The model runs in a second process."""

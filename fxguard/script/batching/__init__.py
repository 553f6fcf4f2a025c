"""Look in a script for results that depend on how its data was batched. `passes/batching/` has the rules' pages.

`watch.py` and its parts run in the script's process. `coverage.py` and `comparison.py` judge in the command's.
"""

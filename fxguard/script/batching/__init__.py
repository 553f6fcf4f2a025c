"""Look in a script for results that depend on how its data was batched. `passes/batching/` has the rules' pages.

`evaluations.py`, `printed.py`, `recut.py` and `accumulation.py` run in the script's process, and `coverage.py` and
`comparison.py` in the command's.
"""

"""Go through a whole training script, with every loop at its real length, and compute only what is new.

The files here run in the command's process, and import no torch. `inside/` and `replay/` run in the script's.
docs/replay.md follows one script through all of them.
"""

"""Jobs of several ranks. Each rank tells a referee in the command's process of every collective before it makes it.

`board.py`, `referee.py`, `hangs.py`, `nodes.py` and `worlds.py` run in the command's process, and import no torch.
`limits.py` and `messages.py` serve both sides, and the rest runs in the ranks.
docs/ranks.md has the method.
"""

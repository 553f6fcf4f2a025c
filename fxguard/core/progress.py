"""The logs that tell what fxguard is doing, and why."""

import logging

#: Gets a debug record as each run starts. One for the whole model has a `size` attribute.
progress = logging.getLogger("fxguard.progress")
#: Gets a debug record for each thing that a strategy settles, and for each strategy or shortcut that declines.
decisions = logging.getLogger("fxguard.decisions")

"""The log that tells what fxguard is doing."""

import logging

#: Gets a debug record as each run starts. One for the whole model has a `size` attribute.
progress = logging.getLogger("fxguard.progress")

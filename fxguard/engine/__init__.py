"""From a caller's model and options to a report. `Engine.check` takes a `Loop`, and every way in uses it."""

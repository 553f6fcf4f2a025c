"""Carry a dry run's repairs into the real job. A later attempt of the dry run gets them in the same way."""

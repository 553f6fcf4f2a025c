"""Decide what a script's process computes, and stand in for the rest."""

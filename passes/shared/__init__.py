"""Saved models name a class in here."""

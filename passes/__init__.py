"""The built-in rules, one to a file. Files that start with an underscore hold what several rules share.

Saved models name the `Repair` classes here by import path, so those paths and their attributes must stay.
"""

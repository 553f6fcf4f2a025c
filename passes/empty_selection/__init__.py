"""FXG202: a selection with no rows meets an op that needs some."""

"""FXG5xx: results that depend on how the data was batched. A dry run looks for all of them, and `check` for two."""

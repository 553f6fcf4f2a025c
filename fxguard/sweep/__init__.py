"""Choose the runs that decide every size in one mode, and give a `Cover` for each."""

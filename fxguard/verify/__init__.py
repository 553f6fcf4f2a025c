"""Check the repairs against the original and against their own references."""

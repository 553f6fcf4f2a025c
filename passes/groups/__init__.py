"""The rules about a batch that is cut into groups, or that loses rows."""

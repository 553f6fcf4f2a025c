"""Follow the state that one step leaves for the next, such as a queue's cursor, until it fails or repeats."""

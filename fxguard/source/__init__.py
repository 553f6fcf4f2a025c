"""Read the user's source text: its expressions, the lines that build its layers, and what it accepts."""

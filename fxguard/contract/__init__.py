"""What the engine and the rules say to each other. `fxguard.rules` exports it."""

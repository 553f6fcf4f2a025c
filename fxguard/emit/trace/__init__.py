"""The tracer, which turns one module's Python forward into an fx graph."""

"""What runs in the script's process, apart from replay: its start, its account of itself, and its faults."""

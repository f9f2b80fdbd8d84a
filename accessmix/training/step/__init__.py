"""One optimiser step: its counts, its end and its state."""

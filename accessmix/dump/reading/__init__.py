"""`load`, and the batches of rows that a loaded dump gives."""

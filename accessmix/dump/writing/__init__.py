"""`dump` and `dump_batches`: from the sites of a model to the files."""

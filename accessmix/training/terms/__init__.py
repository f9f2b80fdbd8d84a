"""What a term is, and how one pass evaluates it."""

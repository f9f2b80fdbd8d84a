"""`edit`, and the changes that it takes."""

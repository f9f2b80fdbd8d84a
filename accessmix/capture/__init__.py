"""`capture` and `WithCaptures`, and the ways of reading what they keep."""

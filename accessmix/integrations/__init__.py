"""Bridges to other libraries. Import the one you need; each needs its library."""

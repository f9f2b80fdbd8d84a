"""Terms on a model that stays itself."""

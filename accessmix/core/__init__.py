"""Sites, the one dispatch, and scopes. Nothing here is public."""

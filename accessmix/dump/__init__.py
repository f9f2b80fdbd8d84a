"""Activations on disk: `writing` makes a dump, `reading` opens one, and `files` is its format."""

"""Tools for looking inside a model: trace, monitor and compare."""

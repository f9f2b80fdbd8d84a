# Multiply the sites' tensors by a number.
defaults:
  - default
  - _self_

sites: ???
change:
  scale: ???

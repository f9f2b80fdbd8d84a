# Replace the sites' tensors by zeros.
defaults:
  - default
  - _self_

sites: ???
change: zero

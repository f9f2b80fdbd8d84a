# Replace the sites' tensors by a function of them.
defaults:
  - default
  - _self_

sites: ???
change:
  fn: ???  # A dotted path, or a node with a _target_.

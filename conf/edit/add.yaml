# Add a vector from a .pt, .safetensors or .npy file.
defaults:
  - default
  - _self_

sites: ???
change:
  add: ???
  strength: 1.0
  key: null  # Which tensor, if the file has several.
  dim: null  # That of the features, if they don't come last.

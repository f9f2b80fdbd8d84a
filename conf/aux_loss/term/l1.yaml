# Make activations sparse.
sites: "**/hidden_states"  # Every block.
loss:
  _target_: accessmix.losses.L1
inputs: []
weight: 1e-3

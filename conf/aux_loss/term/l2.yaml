# Keep activations small.
sites: "**/hidden_states"  # Every block.
loss:
  _target_: accessmix.losses.L2
inputs: []
weight: 1e-3

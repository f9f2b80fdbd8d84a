# Spread tokens evenly over the experts.
sites: "**/router_logits"
loss:
  _target_: accessmix.losses.LoadBalance
  top_k: null  # The router's own choice is read.
inputs: []
weight: 1e-2

# Keep a router's logits small.
sites: "**/router_logits"
loss:
  _target_: accessmix.losses.RouterZ
inputs: []
weight: 1e-3

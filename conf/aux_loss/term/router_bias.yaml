# Balance the experts with no loss, by moving each router's bias after every step.
sites: "**/router_logits"
loss:
  _target_: accessmix.losses.RouterBias
  rate: 1e-3

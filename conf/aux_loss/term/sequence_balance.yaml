# Spread each sequence's tokens over the experts.
sites: "**/router_logits"
loss:
  _target_: accessmix.losses.SequenceBalance
weight: 1e-4

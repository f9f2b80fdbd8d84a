# Spread the examples' hidden states apart. The paper takes a block a quarter of the way up.
sites: ???
loss:
  _target_: accessmix.losses.Dispersive
  temperature: 1.0
weight: 0.25

# A new classifier on each site.
sites: "**/hidden_states"  # Every block.
loss:
  _target_: accessmix.losses.DeepSupervision
head:
  _target_: torch.nn.LazyLinear
  out_features: ???  # The number of classes.
per_site: true
inputs: [labels]
weight: 1.0
training_only: true

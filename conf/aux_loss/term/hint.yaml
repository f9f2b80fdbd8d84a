# Regress a teacher's hidden layers (FitNets).
sites: "**.-1/hidden_states"  # The last block.
loss:
  _target_: accessmix.losses.Hint
head:
  _target_: torch.nn.LazyLinear
  out_features: ???  # The width of the teacher.
per_site: true
inputs:
  - teacher: "**.-1/hidden_states"
weight: 1.0
training_only: true

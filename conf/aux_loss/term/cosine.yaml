# Point the same way as a teacher's hidden layers. For another width, add a head.
sites: "**.-1/hidden_states"  # The last block.
loss:
  _target_: accessmix.losses.Cosine
inputs:
  - teacher: "**.-1/hidden_states"
weight: 1.0
training_only: true

# Match a teacher's hidden layers up to rotation and scale.
sites: "**.-1/hidden_states"  # The last block.
loss:
  _target_: accessmix.losses.LinearCKA
inputs:
  - teacher: "**.-1/hidden_states"
weight: 1.0
training_only: true

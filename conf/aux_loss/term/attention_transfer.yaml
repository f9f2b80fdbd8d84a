# Match where a teacher's feature maps are active.
sites: ???  # Convolutional maps.
loss:
  _target_: accessmix.losses.AttentionTransfer
inputs:
  - teacher: ???
weight: 1000.0
training_only: true

# Match which samples of a batch a teacher finds alike.
sites: "**.-1/hidden_states"  # The last block.
loss:
  _target_: accessmix.losses.SimilarityPreserving
inputs:
  - teacher: "**.-1/hidden_states"
weight: 3000.0
training_only: true

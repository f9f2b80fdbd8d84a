# Match a teacher's attention scores in the last block.
sites: "**.-1.**@attention/scores"
loss:
  _target_: accessmix.losses.AttentionScores
inputs:
  - teacher: "**.-1.**@attention/scores"
weight: 1.0
training_only: true

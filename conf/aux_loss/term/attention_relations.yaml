# Match how a teacher's queries, keys or values relate to each other in the last block.
sites: "**.-1.**@attention:input.{query,key,value}"
loss:
  _target_: accessmix.losses.AttentionRelations
  heads: null  # As many relation heads as the student has attention heads.
  causal: false
inputs:
  - teacher: "**.-1.**@attention:input.{query,key,value}"
weight: 1.0
training_only: true

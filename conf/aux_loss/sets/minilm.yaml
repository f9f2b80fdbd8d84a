# @package aux_loss
# MiniLM's relations among queries, keys and values, between the last layers of two BERTs.
attention_relations:
  sites: "**.layer.-1.attention.self@attention:input.{query,key,value}"
  loss:
    _target_: accessmix.losses.AttentionRelations
    heads: 48  # It has to divide the student's width and the teacher's.
  inputs:
    - teacher: "**.layer.-1.attention.self@attention:input.{query,key,value}"
  reduction: sum
  weight: 1.0
  training_only: true

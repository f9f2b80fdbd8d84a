# @package aux_loss
# TinyBERT's losses on the layers, for a BERT of 4 layers and a teacher of 12 of width 768.
attention_scores:
  sites: "**.layer.{0..3}.attention.self@attention/scores"
  loss:
    _target_: accessmix.losses.AttentionScores
  inputs:
    - teacher: "**.layer.{2..11..3}.attention.self@attention/scores"
  reduction: sum
  weight: 1.0
  training_only: true
hint:
  sites: ["**.embeddings", "**.layer.{0..3}"]
  loss:
    _target_: accessmix.losses.Hint
  head:
    _target_: torch.nn.LazyLinear
    out_features: 768
  inputs:
    - teacher: ["**.embeddings", "**.layer.{2..11..3}"]
  reduction: sum
  weight: 1.0
  training_only: true

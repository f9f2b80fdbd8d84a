# @package _global_
defaults:
  - baseline
  - override /aux_loss: deep_supervision

aux_loss:
  deep_supervision:
    sites: "blocks.{3,7}"
    head:
      out_features: 10
    inputs: [target]

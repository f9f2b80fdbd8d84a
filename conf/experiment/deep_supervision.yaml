# @package _global_
defaults:
  - baseline
  - override /aux_loss: deep_supervision

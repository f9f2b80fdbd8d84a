# @package _global_
defaults:
  - ctc_baseline
  - override /aux_loss: interctc

# @package _global_
defaults:
  - ctc_baseline
  - override /aux_loss: interctc

aux_loss:
  interctc:
    sites: blocks.3
    head: decoder

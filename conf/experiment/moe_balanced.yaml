# @package _global_
defaults:
  - moe_baseline
  - override /aux_loss: [load_balance, router_z]

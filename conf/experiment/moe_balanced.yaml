# @package _global_
defaults:
  - moe_baseline
  - override /aux_loss: [load_balance, router_z]

aux_loss:
  load_balance:
    loss:
      top_k: ${model.top_k}

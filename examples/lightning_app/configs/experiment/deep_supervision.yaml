# @package _global_
# Two inner blocks each get a classifier of their own.
defaults:
  - /aux_loss: deep_supervision

aux_loss:
  deep_supervision:
    sites: "blocks.{2,5}"
    head: {out_features: 10}
    inputs: [y]

callbacks:
  aux_losses:
    _target_: accessmix.integrations.lightning.AuxLossesCallback
    terms: ${aux_loss}
    model: net
    keys: [x, y]  # The names of a batch's items.

defaults:
  - access: disabled
  - aux_loss: deep_supervision
  - _self_

hydra:
  searchpath: [pkg://accessmix.conf]

aux_loss:
  deep_supervision:
    sites: "{1,3}"
    weight: 3e-1
    head:
      out_features: 2

steps: 100

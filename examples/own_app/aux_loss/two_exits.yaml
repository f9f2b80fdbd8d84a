# An installed option, adjusted to this app's model. The adjustments are here and not in
# config.yaml, so that they go away with the option: python app.py '~aux_loss'
defaults:
  - deep_supervision
  - _self_

deep_supervision:
  sites: "{1,3}"
  inputs: [target]
  weight: 3e-1
  head:
    out_features: 2

defaults:
  - _self_
  - data: digits
  - model: digits
  - callbacks: default
  - logger: csv
  - trainer: default
  - experiment: null

seed: 0

hydra:
  searchpath: [pkg://accessmix.conf]  # For the groups that the experiments name.

# @package _global_
# No terms: the flag stores each block's tensor, and the training step penalises what it finds.
# access=disabled turns that off.
defaults:
  - baseline
  - override /access: graph

registry_penalty: 1e-3

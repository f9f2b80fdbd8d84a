# @package _global_
# A mixture-of-experts character model of Python's own documentation.
defaults:
  - override /model: moe
  - override /data: pydoc

lr: 3e-3
trainer:
  max_epochs: 4

# @package _global_
# Read strips of digit images with CTC.
defaults:
  - override /model: ctc
  - override /data: strips

lr: 2e-3
trainer:
  max_epochs: 12

# @package _global_
# Twelve plain layers on handwritten digits.
defaults:
  - override /model: mlp
  - override /data: digits

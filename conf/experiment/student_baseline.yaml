# @package _global_
# A thin, deep network on handwritten digits.
defaults:
  - baseline

model:
  depth: 8
  width: 32

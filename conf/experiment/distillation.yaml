# @package _global_
# The student's hidden layers learn those of a wide, shallow teacher.
defaults:
  - student_baseline
  - override /aux_loss: hint

teacher:
  _target_: models.DeepMLP
  depth: 2
  width: 256

aux_loss:
  hint:
    sites: "blocks.{2,5}"
    inputs:
      - teacher: "blocks.{0,1}"
    head:
      out_features: ${teacher.width}

_target_: models.DeepMLP
depth: 12
width: 64

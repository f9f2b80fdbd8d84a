_target_: models.StripReader
depth: 8
width: 48

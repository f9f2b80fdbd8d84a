_target_: models.CharacterMoE
depth: 2
width: 64
experts: 8
top_k: 2

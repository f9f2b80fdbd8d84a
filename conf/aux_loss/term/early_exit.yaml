# Have each block of a language model predict the labels, through the model's own head.
sites: "**/hidden_states"  # For block 2 alone: "**.2/hidden_states"
loss:
  _target_: accessmix.losses.DeepSupervision
head:
  _target_: accessmix.heads.ModelHead
inputs: [labels]
weight: 0.3
recompute: true  # Only one exit's logits are held at a time.
training_only: true

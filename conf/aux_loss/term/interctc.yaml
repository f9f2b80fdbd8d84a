# CTC through the model's own decoder. Train on losses.combine(main_loss).
sites: ???  # Blocks of the encoder.
loss:
  _target_: accessmix.losses.InterCTC
  blank: 0
head: ???  # The path of the model's output layer.
inputs: [target, input_lengths, target_lengths]
weight: 0.3  # For each site.
reduction: sum
takes_from_main: true
training_only: true

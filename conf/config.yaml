# For examples/train.py. This file, and the groups model, data and experiment, are not installed.
defaults:
  - _self_
  - model: mlp
  - data: digits
  - access: disabled
  - aux_loss: null
  - teacher: null
  - monitor: disabled
  - capture: disabled
  - edit: disabled
  - dump: disabled
  - experiment: null

access: null
aux_loss: null
teacher: null  # An option of the group; or a model with a _target_, which is trained first.
monitor: null  # It watches the training, and the next three act on the test.
capture: null
edit: null
dump: null

name: null  # In the results. By default it is the experiment's.
seed: 0
batch_size: 32
lr: 1e-3
teacher_data: null  # What the teacher is trained on, if not on data.
registry_penalty: 0.0  # The weight of the mean square of all that the flag stores.
compile: false  # true, or the name of a backend.
checkpointing: false
ckpt_path: null  # Resume from here.

trainer:  # Lightning's; add any other with +trainer.name=value.
  max_epochs: 20
  accelerator: auto
  devices: 1
  strategy: auto
  precision: 32-true
  enable_progress_bar: true
  enable_model_summary: false
  num_sanity_val_steps: 0
  log_every_n_steps: 20

hydra:
  job:
    chdir: false

_target_: lightning.pytorch.Trainer
max_epochs: 10
accelerator: auto
devices: 1
log_every_n_steps: 10
enable_progress_bar: false
enable_model_summary: false

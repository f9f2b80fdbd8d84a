# Stop at the first NaN or infinity.
# am.monitor(model, **cfg.monitor), or MonitorCallback(**cfg.monitor).
sites: null  # Every leaf module.
every: 1
history: 500
grad: true
raise_on_nonfinite: true

# am.monitor(model, **cfg.monitor) does nothing. The other keys are there so that a sweep can set them.
defaults:
  - default
  - _self_

enabled: false

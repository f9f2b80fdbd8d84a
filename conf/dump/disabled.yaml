# am.dump(model, **cfg.dump) does nothing. The other keys are there so that a sweep can set them.
defaults:
  - default
  - _self_

enabled: false
folder: null

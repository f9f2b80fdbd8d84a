# am.capture(model, **cfg.capture), or CaptureCallback(**cfg.capture).
sites: "*"  # The model's children. "**/*" is every registered tensor.
detach: false
convert_to_cpu: false
copy: true
reduce: null  # A function's dotted path, or a node with a _target_.
calls: null
grad: false
strict: true

# am.edit(model, **cfg.edit). Set sites and change, or write several in changes.
sites: null
change: null  # zero, {scale: 0.5}, {add: vector.pt, strength: 4} or {fn: torch.neg}.
changes: {}  # A change for each selector.
grad: false
calls: null
strict: true

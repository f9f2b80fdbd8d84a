_target_: digits.DigitsModule
net: {_target_: digits.Net, depth: 8, width: 64}
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 1e-3}

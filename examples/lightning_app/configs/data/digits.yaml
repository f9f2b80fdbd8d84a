_target_: digits.DigitsData
batch_size: 32

# A moving average of the student.
ema: 0.999
inputs: null  # Keys of the batch, if it isn't called as the student is.

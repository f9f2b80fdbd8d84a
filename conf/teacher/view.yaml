# A second pass of the student, with gradients.
_target_: accessmix.View
inputs: null  # Keys of the batch, if it isn't the same pass with other dropout.

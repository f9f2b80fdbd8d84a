# The teacher or the reference model that a trainer of TRL holds.
model: trainer

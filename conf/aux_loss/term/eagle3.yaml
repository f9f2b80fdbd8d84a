# EAGLE-3's draft model, as the terms eagle3_1, eagle3_2, ... It never changes the model.
_target_: accessmix.drafts.Eagle3
depth: 3
weight: 1.0
decay: 0.8
layers: null  # An early, a middle and a late one.
lr: null
schedule: null
accuracy: true

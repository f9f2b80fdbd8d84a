# Medusa's draft heads, as the terms medusa1, medusa2, ...
_target_: accessmix.drafts.Medusa
depth: 3
weight: null  # It is 1 if the heads train alone, and else 0.2.
decay: 0.8
detach: null  # true trains the heads alone, which is the default on a frozen model.
lr: null
schedule: null
accuracy: true

# Tell each example from the others, by its mean hidden state in an am.View or a moving average.
sites: "**.-1/hidden_states"
head:
  _target_: accessmix.heads.MeanOfTokens
loss:
  _target_: accessmix.losses.InfoNCE
  temperature: 0.07
  queue: 0
inputs:
  - {term: info_nce, teacher: true}
weight: 1.0

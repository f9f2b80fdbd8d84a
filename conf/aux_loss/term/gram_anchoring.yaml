# Keep the tokens' similarities to each other as a teacher has them.
sites: "**.-1/hidden_states"
loss:
  _target_: accessmix.losses.GramAnchoring
inputs:
  - teacher: "**.-1/hidden_states"
weight: 2.0

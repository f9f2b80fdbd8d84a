# Layer 3 of distilgpt2's 6 predicts the next token too, through the model's own norm and head.
exit:
  sites: "**.2/hidden_states"
  head: {_target_: accessmix.heads.ModelHead}
  loss: {_target_: accessmix.losses.DeepSupervision}
  inputs: [labels]
  weight: 0.3

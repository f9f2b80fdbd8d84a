# Keep cross-attention near its diagonal.
sites: "**.encoder_attn@attention/weights"
loss:
  _target_: accessmix.losses.GuidedAttention
  sigma: 0.2
inputs: [attention_mask]  # That of the keys.
weight: 1.0

defaults:
  - term/gram_anchoring@gram_anchoring

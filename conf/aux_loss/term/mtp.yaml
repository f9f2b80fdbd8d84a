# DeepSeek-V3's multi-token prediction, as the terms mtp1, mtp2, ...
_target_: accessmix.drafts.MTP
depth: 1
weight: 0.3
detach: null  # true trains the new modules alone, which is the default on a frozen model.
lr: null
schedule: null
accuracy: false

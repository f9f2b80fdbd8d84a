# Registered tensors keep their graph, so a loss on them trains the model.
enabled: true
detach: false
convert_to_cpu: false
copy: true

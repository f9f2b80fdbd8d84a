# Registered tensors are stored without their graph.
enabled: true
detach: true
convert_to_cpu: false
copy: true

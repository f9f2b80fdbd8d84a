# Registered tensors are stored on the CPU, without their graph.
enabled: true
detach: true
convert_to_cpu: true
copy: true

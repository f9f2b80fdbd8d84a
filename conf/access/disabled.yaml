# The registry stores nothing.
enabled: false
detach: false
convert_to_cpu: false
copy: true

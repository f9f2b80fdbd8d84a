# The student with its adapters off.
adapters: false

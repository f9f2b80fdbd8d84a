# @package _global_
# The training is monitored, and each evaluation is dumped.
defaults:
  - /monitor@callbacks.monitor: default
  - /dump@callbacks.dump: default

callbacks:
  monitor:
    _target_: accessmix.integrations.lightning.MonitorCallback
    module: net
  dump:
    _target_: accessmix.integrations.lightning.DumpCallback
    module: net

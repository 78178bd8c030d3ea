# Every GPU of this machine, one process each.
defaults: [default]
devices: auto
strategy: ddp

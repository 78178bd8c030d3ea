# Multi-GPU training with DistributedDataParallel, on every GPU of this machine.
defaults: [default]
devices: auto
strategy: ddp

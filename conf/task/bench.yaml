# Time the loader alone, the model alone and both, and name the bottleneck.
_target_: stoker.tasks.bench.bench
seconds: 10

# Time the loader alone, the model alone and both together, and report the bottleneck.
_target_: stoker.tasks.run_bench
seconds: 10

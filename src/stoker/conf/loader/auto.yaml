# The default. It chooses up to 4 workers for each GPU, from the cores, memory, OS and workload.
_target_: stoker.loading.LoaderRequest

# These two keys change the results, so no preset sets them.
batch_size: 128
drop_last: false

# These keys change only the speed. Any value other than auto is used as it is.
engine: auto # Or threads, or processes.
num_workers: auto # 0 loads batches in the main thread.
prefetch_factor: auto
pin_memory: auto
persistent_workers: auto
start_method: auto # Or spawn, fork or forkserver.
timeout: 0 # The seconds to wait for a batch. 0 means no limit.
worker_init_fn: null # A function's name, such as my_module.my_function.
tuned_for: null # task=tune records the machine and the workload here.

# The values that auto uses if the machine has enough cores and memory. Presets change these.
prefer:
  _target_: stoker.loading.Preferences
  num_workers: auto # 4, or at most 1 for cached text and cached small images.
  max_processes: null
  prefetch_factor: 2
  start_method: null # null uses the operating system's default.
  cache: auto # The cache mode that data.cache=auto uses.

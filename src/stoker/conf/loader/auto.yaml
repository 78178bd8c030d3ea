# The default. Follows the cores, memory, OS and workload: up to 4 workers a GPU.
_target_: stoker.loading.LoaderRequest

# These two change results, so no preset sets them.
batch_size: 128
drop_last: false

# These change only speed. A value other than auto is obeyed as it stands.
engine: auto # Or threads, or processes.
num_workers: auto # 0 loads in the calling thread.
prefetch_factor: auto
pin_memory: auto
persistent_workers: auto
start_method: auto # Or spawn, fork or forkserver.
timeout: 0 # Seconds to wait for a batch. 0 waits for ever.
worker_init_fn: null # Such as my_module.my_function.
tuned_for: null # task=tune writes this.

# What auto aims for, as far as the host's cores and memory allow. Presets change these.
prefer:
  _target_: stoker.loading.Preferences
  num_workers: auto # 4, or at most 1 for cached text and cached small images.
  max_processes: null
  prefetch_factor: 2
  start_method: null # The platform's own.
  cache: auto # What data.cache=auto comes to.

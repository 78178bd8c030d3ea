# Check the host, data, workers and model before a long run.
_target_: stoker.tasks.run_doctor

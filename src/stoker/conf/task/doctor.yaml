# Check the machine, the data, the workers and the model before a long run.
_target_: stoker.tasks.run_doctor

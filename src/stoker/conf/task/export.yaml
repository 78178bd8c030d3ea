# Write a checkpoint's network for use elsewhere, with its preprocessing, and check it.
_target_: stoker.tasks.run_export
format: onnx # Or safetensors.

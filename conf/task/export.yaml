# Write a checkpoint's network for use elsewhere, with its preprocessing, and check it.
_target_: stoker.tasks.export.export
format: onnx # Or safetensors.

# Export a checkpoint to ONNX or safetensors with its preprocessing, and check the result.
_target_: stoker.tasks.run_export
format: onnx # Or safetensors.

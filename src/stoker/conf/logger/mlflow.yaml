# Also log to MLflow. Needs the extra `mlflow`.
_target_: stoker.training.mlflow_logger
experiment_name: stoker
tracking_uri: null # The default is $MLFLOW_TRACKING_URI, or else mlflow.db in the current folder.

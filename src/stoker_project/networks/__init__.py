"""The networks. Each is named by a file in `conf/model`."""

"""The networks. A file in `conf/model` selects each network and sets its arguments."""

_target_: my_models.Net
hidden: 6

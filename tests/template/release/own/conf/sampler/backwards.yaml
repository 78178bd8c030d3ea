_target_: my_data.Backwards

_target_: data.digits

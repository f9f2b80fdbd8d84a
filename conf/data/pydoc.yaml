_target_: data.documentation
context: 64

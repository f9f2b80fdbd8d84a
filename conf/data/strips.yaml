_target_: data.digit_strips
strips: 2000

"""What is read from the model itself: its masks, its labels, its logits and its routers."""

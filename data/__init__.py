"""Read images, depth maps and video clips, and convert them to samples for training and evaluation."""

"""Find pairs of image and depth in lists and directories, and the scene of each."""

"""Camera intrinsics, from arguments, calibration files and EXIF."""

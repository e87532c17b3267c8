"""Video files and lists of frames, as lazy clips."""

"""Files, archives, object stores, the annotation index and the decoders."""

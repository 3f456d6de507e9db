"""Image decoding and the features computed from pixels."""

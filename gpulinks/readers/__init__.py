"""One reader per input format, and the registry that dispatches to them."""

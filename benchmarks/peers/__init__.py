"""Equivalent implementations with other libraries, each with its fastest comparable settings."""

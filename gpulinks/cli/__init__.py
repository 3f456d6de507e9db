"""The `gpulinks` command. Expensive imports are deferred to the command handlers."""

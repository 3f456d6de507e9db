from gpulinks_kernels.fork import register_fork_handlers

register_fork_handlers()

"""What depends on the machine: device, threads, memory, kernels and time."""

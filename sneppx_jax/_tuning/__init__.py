"""Try the GPU and TPU kernels on this machine's own device, in a child process, and store how each fared.

`session` decides what to try and records it. `child` carries its requests to `bench`, which holds the device.
"""

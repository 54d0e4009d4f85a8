"""The CPU kernels' conformance cases on emulated Arm processors: `make test-arm`."""

"""`--distgpu-torch-suites`: runs torch's own test cases on our ranks."""

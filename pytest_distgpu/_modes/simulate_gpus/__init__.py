"""`--distgpu-simulate-gpus`: the pytest process's side. The simulation is in `_simulate`."""

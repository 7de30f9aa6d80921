"""The parts of check_gpu.py. Only `measure` and `models` import PyTorch."""

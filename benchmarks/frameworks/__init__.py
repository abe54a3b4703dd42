"""Each framework, stock and with safeckpt: ``python -m benchmarks.frameworks``."""

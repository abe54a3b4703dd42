"""Stores behind fsspec URLs. A cloud's client is imported only when one of its URLs is opened."""

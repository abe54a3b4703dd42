"""Stores behind fsspec URLs. No module here imports a cloud client."""

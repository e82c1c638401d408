"""A vLLM server on the worker."""

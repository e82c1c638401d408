"""Run KerasHub models in this process, on JAX."""

"""Pipelines that read Pub/Sub."""

"""The rules of a Databricks job as Spark SQL, and the helpers that job.py runs them with.

job.sql is written from the same expressions, so the two jobs cannot differ in a verdict.
"""

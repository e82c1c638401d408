"""Smoke tests for Beam targets."""

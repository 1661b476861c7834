"""Runs a function on DTensors, or on one shard of the classes."""

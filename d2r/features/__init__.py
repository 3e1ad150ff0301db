"""Stages that add named columns to a pool, or transform them, for a ranker to read."""

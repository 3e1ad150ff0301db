"""Fitting a fuser with Lightning."""

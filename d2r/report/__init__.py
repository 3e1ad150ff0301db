"""Comparing methods on a user's data, plots, and the HTML report."""

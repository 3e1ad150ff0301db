"""Boxes as flat columns, and how their image ids and classes line up."""

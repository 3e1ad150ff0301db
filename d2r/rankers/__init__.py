"""Stages that turn feature columns into scores, and the losses that they learn by."""

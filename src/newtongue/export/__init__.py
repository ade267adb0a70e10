"""Exporting a model for other people and other programs."""

from newtongue.export.directory import export_model

__all__ = ["export_model"]

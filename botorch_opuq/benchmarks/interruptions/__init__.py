"""Campaigns under random signals."""

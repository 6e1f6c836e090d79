"""Shipped configs: one for each method, and overlays."""

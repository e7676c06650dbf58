"""Measurements on real clusters, and the demonstration that shows them."""

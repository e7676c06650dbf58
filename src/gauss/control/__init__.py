"""Configurations over time: the sanitizer, the rules for orders, and the certificates that end an epoch."""

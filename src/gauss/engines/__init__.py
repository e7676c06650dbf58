"""The built-in consensus engines. Each is found by its entry point, as a plug-in is."""

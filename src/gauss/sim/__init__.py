"""The deterministic simulator: the real node code on a simulated network, disk and clock."""

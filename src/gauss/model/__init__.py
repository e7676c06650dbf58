"""The plain values that nodes and clients sign, store and exchange."""

"""What every layer uses: errors, limits, encoding and cryptography."""

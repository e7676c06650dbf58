"""Real processes under faults and changes, with a checked history of what their clients saw."""

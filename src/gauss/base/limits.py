"""The bound on everything that can grow. Those that execution depends on are part of the protocol."""

KIB = 1 << 10
MIB = 1 << 20

# Requests
MAX_KEY_BYTES = 4 * KIB
MAX_VALUE_BYTES = 1 * MIB
MAX_ENTRY_BYTES = 4 * MIB
MAX_BATCH_CALLS = 4096
MAX_RESULT_BYTES = 4 * MIB  # All the results of one batch.
DEFAULT_QUOTA_BYTES = 2048 * MIB

# Sessions
SESSION_WINDOW = 32  # Batches of one session that may be unacknowledged.
SESSION_LIFETIME_MS = 2 * 3600 * 1000
IDEMPOTENCY_LIFETIME_MS = 3600 * 1000

# Configurations
MAX_MEMBERS = 128
MAX_WEIGHT = 1_000_000
MAX_KEYS = 4096  # Clients, operators and followers together.
MAX_ACCESS_BYTES = 1 * MIB  # Their names, keys and roles.
MAX_CONTROL_BYTES = 256 * KIB
MAX_ORDER_LIFETIME_MS = 30 * 24 * 3600 * 1000
MAX_ORDERS = 4096  # Orders whose deadline has not passed.
MAX_SOURCE_BYTES = 16 * MIB  # One version of an application.
MAX_SETUP_BYTES = 64 * KIB  # What one member may post for one attempt.

# Connections
MAX_FRAME_BYTES = 5 * MIB
MAX_CONNECTIONS = 4096
MAX_BACKLOG_BYTES = 32 * MIB  # Unsent to one connection.
MAX_WATCHES = 256  # On one connection.

# Pending requests
MAX_PENDING_BYTES = 64 * MIB
MAX_PENDING_BYTES_PER_SENDER = 8 * MIB

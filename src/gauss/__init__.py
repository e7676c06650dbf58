"""Byzantine-fault-tolerant state machine replication that never stops to be reconfigured."""

"""A frontend's side of a request: its replica, its batch or stream, and its failover."""

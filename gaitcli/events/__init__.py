"""The durable store of stream events: history, retained walks, the outbox and file progress."""

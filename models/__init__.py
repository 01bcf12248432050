"""Networks and losses. They operate on tensors only and import nothing from `gaitcli`."""

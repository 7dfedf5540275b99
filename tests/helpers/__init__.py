"""What the tests share: the oracle, the cases, and real servers and clients."""

"""How commands write their results and their errors."""

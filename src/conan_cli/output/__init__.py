"""How commands write their results, notes, errors and help."""

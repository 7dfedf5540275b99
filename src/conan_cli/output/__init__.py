"""How commands write their results, their notes and their errors."""

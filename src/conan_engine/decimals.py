"""How many decimals scores and thresholds have."""

SCORE_DECIMALS = 6
"""A score is shown with this many, and so is a threshold that must fall between two close scores."""

THRESHOLD_DECIMALS = 4
"""A metric's threshold has this many, unless the scores on either side of it are too close together for that."""

"""The commands' options, and the reading of what they name."""

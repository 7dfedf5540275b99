"""Both sides of a Triton server: `server` and `supervisor` run one, and `instance` is what runs inside it."""

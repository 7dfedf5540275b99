"""Both sides of a Triton server: `server` starts and stops one, and `model` is what runs inside it."""

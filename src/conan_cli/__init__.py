"""The `conan-engine` commands. Each composes the other packages, and imports them only when it runs."""

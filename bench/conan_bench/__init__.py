"""The load generator behind `conan-engine bench`, and its reports."""

"""One module for each command. A new command is a function here, and a line in `conan_cli.main`."""

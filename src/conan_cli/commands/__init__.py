"""One module for each command. A new one has a function of the module's name, and is listed in `conan_cli.main`."""

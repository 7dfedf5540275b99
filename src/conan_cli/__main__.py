from conan_cli.main import main

main()

from tokenrig.cli.main import main

main()

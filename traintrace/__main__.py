from traintrace.cli import main

main()

from gauss.cli import main

main()

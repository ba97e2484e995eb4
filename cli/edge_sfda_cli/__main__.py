from edge_sfda_cli.main import main

main()

from unshard.cli.main import main

main()

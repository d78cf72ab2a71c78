from unshard.cli import main

main()

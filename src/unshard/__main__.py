from unshard.cli import as_program

as_program()

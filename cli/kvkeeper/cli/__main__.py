from kvkeeper.cli.main import main

main(prog_name="kvkeeper")

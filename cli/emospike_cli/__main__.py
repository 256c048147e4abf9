from emospike_cli.main import main

main(prog_name="emospike")

from shapecheck.cli.main import main

main(prog_name="shapecheck")

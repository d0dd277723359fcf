from dra_driver.cli.main import main

main(prog_name="gpu-dra")

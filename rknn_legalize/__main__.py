from rknn_legalize.cli.command import run

run()

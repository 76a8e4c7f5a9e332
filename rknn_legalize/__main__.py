from rknn_legalize.cli import run

run()

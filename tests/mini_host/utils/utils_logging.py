import logging
import os
import sys


def init_logging(rank, output_directory):
    if rank == 0:
        root = logging.getLogger()
        root.setLevel(logging.INFO)
        root.addHandler(logging.FileHandler(os.path.join(output_directory, "training.log")))
        root.addHandler(logging.StreamHandler(sys.stdout))

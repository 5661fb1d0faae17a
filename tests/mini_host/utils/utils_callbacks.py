import logging
from pathlib import Path

import torch.distributed as dist

from eval import verification


class CallBackVerification:
    def __init__(self, val_targets, rec_prefix):
        files = [Path(rec_prefix, f"{name}.bin") for name in val_targets if dist.get_rank() == 0]
        self.sets = {file.stem: verification.load_bin(str(file), (112, 112)) for file in files if file.exists()}

    def __call__(self, step, backbone):
        backbone.eval()
        for name, pairs in self.sets.items():
            _, _, accuracy, deviation, _, _ = verification.test(pairs, backbone, 10, 10)
            logging.info("[%s][%d]Accuracy-Flip: %.5f+-%.5f", name, step, accuracy, deviation)
        backbone.train()

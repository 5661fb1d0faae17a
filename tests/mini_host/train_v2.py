"""python train_v2.py configs/NAME.py"""

import logging
import os
import sys

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from backbones import get_model
from dataset import get_dataloader
from losses import CombinedMarginLoss
from lr_scheduler import PolynomialLRWarmup
from partial_fc_v2 import PartialFC_V2
from utils.utils_callbacks import CallBackVerification
from utils.utils_config import get_config
from utils.utils_distributed_sampler import setup_seed
from utils.utils_logging import init_logging

if "RANK" in os.environ:
    distributed.init_process_group("nccl")
else:
    distributed.init_process_group(backend="nccl", init_method="tcp://127.0.0.1:12584", rank=0, world_size=1)
rank, world_size = distributed.get_rank(), distributed.get_world_size()
local_rank = int(os.environ.get("LOCAL_RANK", 0))


def main(config_file):
    cfg = get_config(config_file)
    setup_seed(cfg.seed)
    torch.cuda.set_device(local_rank)
    os.makedirs(cfg.output, exist_ok=True)
    init_logging(rank, cfg.output)

    if cfg.using_wandb:
        import wandb

        try:
            wandb.login(key=cfg.wandb_key)
            wandb.init(entity=cfg.wandb_entity, project=cfg.wandb_project, notes=cfg.notes).config.update(cfg)
        except Exception as error:
            print(f"Weights & Biases is off: {error}")

    train_loader = get_dataloader(
        cfg.rec, local_rank, cfg.batch_size, cfg.dali, cfg.dali_aug, cfg.seed, num_workers=cfg.num_workers
    )
    backbone = get_model(cfg.network, fp16=cfg.fp16, num_features=cfg.embedding_size).cuda()
    backbone = DistributedDataParallel(backbone, device_ids=[local_rank], broadcast_buffers=False)
    backbone.train()
    backbone._set_static_graph()

    margin_loss = CombinedMarginLoss(64, *cfg.margin_list, cfg.interclass_filtering_threshold)
    module_partial_fc = PartialFC_V2(margin_loss, cfg.embedding_size, cfg.num_classes, cfg.sample_rate, False)
    module_partial_fc.train().cuda()
    groups = [{"params": module.parameters()} for module in (backbone, module_partial_fc)]
    if cfg.optimizer == "sgd":
        opt = torch.optim.SGD(groups, cfg.lr, momentum=0.9, weight_decay=cfg.weight_decay)
    elif cfg.optimizer == "adamw":
        opt = torch.optim.AdamW(groups, cfg.lr, weight_decay=cfg.weight_decay)

    cfg.total_batch_size = cfg.batch_size * world_size
    steps_per_epoch = cfg.num_image // cfg.total_batch_size
    cfg.warmup_step, cfg.total_step = steps_per_epoch * cfg.warmup_epoch, steps_per_epoch * cfg.num_epoch
    scheduler = PolynomialLRWarmup(opt, cfg.warmup_step, cfg.total_step)
    stateful_objects = {
        "state_dict_backbone": backbone.module,
        "state_dict_softmax_fc": module_partial_fc,
        "state_optimizer": opt,
        "state_lr_scheduler": scheduler,
    }
    checkpoint_file = os.path.join(cfg.output, f"checkpoint_gpu_{rank}.pt")
    model_file = os.path.join(cfg.output, "model.pt")

    start_epoch = 0
    global_step = 0
    if cfg.resume:
        checkpoint = torch.load(checkpoint_file)
        start_epoch, global_step = checkpoint["epoch"], checkpoint["global_step"]
        for key, component in stateful_objects.items():
            component.load_state_dict(checkpoint[key])

    for key, value in cfg.items():
        logging.info(f": {key:25}{value}")
    validate = CallBackVerification(cfg.val_targets, cfg.rec)
    amp = torch.cuda.amp.GradScaler(growth_interval=5, enabled=cfg.fp16)

    for epoch in range(start_epoch, cfg.num_epoch):
        if isinstance(train_loader, torch.utils.data.DataLoader):
            train_loader.sampler.set_epoch(epoch)
        for _index, (img, local_labels) in enumerate(train_loader):
            global_step += 1
            local_embeddings = backbone(img)
            loss = module_partial_fc(local_embeddings, local_labels)
            amp.scale(loss).backward()
            if global_step % cfg.gradient_acc == 0:
                amp.unscale_(opt)
                torch.nn.utils.clip_grad_norm_(backbone.parameters(), max_norm=5)
                amp.step(opt)
                amp.update()
                opt.zero_grad()
            scheduler.step()
            if cfg.using_wandb:
                wandb.run.log({"Loss/Step Loss": loss.item()})
            if global_step % cfg.frequent == 0:
                learning_rate = scheduler.get_last_lr()[0]
                logging.info(f"Loss {loss.item():.4f}   LearningRate {learning_rate:.6f}   Global Step: {global_step}")
            if global_step % cfg.verbose == 0:
                validate(global_step, backbone)

        if cfg.save_all_states:
            states = {key: component.state_dict() for key, component in stateful_objects.items()}
            torch.save({"epoch": epoch + 1, "global_step": global_step, **states}, checkpoint_file)
        if rank == 0:
            torch.save(backbone.module.state_dict(), model_file)

    if rank == 0:
        torch.save(backbone.module.state_dict(), model_file)


if __name__ == "__main__":
    main(sys.argv[1])

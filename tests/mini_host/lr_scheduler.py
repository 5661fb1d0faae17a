from torch.optim import lr_scheduler


class PolynomialLRWarmup(lr_scheduler._LRScheduler):
    """Linear warm-up, then linear decay. Each decayed rate is computed from the previous one."""

    def __init__(self, optimizer, warmup_iters, total_iters, verbose=False):
        self.warmup_iters = warmup_iters
        self.total_iters = total_iters
        super().__init__(optimizer, verbose=verbose)

    def get_lr(self):
        step = self.last_epoch
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if not 0 < step <= self.total_iters:
            return rates
        if step <= self.warmup_iters:
            return [rate * step / self.warmup_iters for rate in self.base_lrs]
        remaining_steps = self.total_iters - step
        return [rate * remaining_steps / (remaining_steps + 1) for rate in rates]

import torch


class CombinedMarginLoss(torch.nn.Module):
    def __init__(self, s, m1, m2, m3, interclass_filtering_threshold=0):
        super().__init__()
        self.s, self.m1, self.m2, self.m3 = s, m1, m2, m3
        self.interclass_filtering_threshold = float(interclass_filtering_threshold)

    def forward(self, cosines, labels):
        """`labels` is a column, with -1 where the class belongs to another rank."""
        is_target = labels == torch.arange(cosines.shape[1], device=cosines.device)
        if self.interclass_filtering_threshold > 0:
            cosines = cosines * (is_target | (cosines <= self.interclass_filtering_threshold))
        if self.m1 == 1 and self.m3 == 0:
            shift = ((cosines.acos() + self.m2).cos() - cosines).detach()
        elif self.m3 > 0:
            shift = -self.m3
        else:
            raise RuntimeError("unsupported margins")
        return self.s * (cosines + is_target * shift)

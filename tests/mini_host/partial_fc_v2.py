"""Class centres, sharded by rows over the ranks."""

import torch
import torch.distributed as dist
from torch.nn import functional


def all_gather(tensor):
    shards = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, tensor.contiguous())
    return torch.cat(shards)


def all_reduce(tensor, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, embeddings):
        return all_gather(embeddings)

    @staticmethod
    def backward(ctx, gradient):
        world_size = dist.get_world_size()
        return all_reduce(gradient.clone()).chunk(world_size)[dist.get_rank()] * world_size


class ShardedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        is_target = labels == torch.arange(logits.shape[1], device=logits.device)
        logits.sub_(all_reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)).exp_()
        logits.div_(all_reduce(logits.sum(1, keepdim=True)))
        ctx.save_for_backward(logits - is_target.to(logits.dtype))
        return -all_reduce((logits * is_target).sum(1)).clamp_min(1e-30).log().mean()

    @staticmethod
    def backward(ctx, gradient):
        (error,) = ctx.saved_tensors
        return error / len(error) * gradient.item(), None


class DistCrossEntropy(torch.nn.Module):
    def forward(self, logits, labels):
        return ShardedCrossEntropy.apply(logits, labels)


class PartialFC_V2(torch.nn.Module):
    def __init__(self, margin_loss, embedding_size, num_classes, sample_rate=1.0, fp16=False):
        super().__init__()
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        shard_size, remainder = divmod(num_classes, self.world_size)
        self.num_local = shard_size + (self.rank < remainder)
        self.class_start = shard_size * self.rank + min(self.rank, remainder)
        self.num_sample = int(sample_rate * self.num_local)
        self.embedding_size = embedding_size
        self.sample_rate = sample_rate
        self.fp16 = fp16
        self.last_batch_size = 0
        self.weight = torch.nn.Parameter(0.01 * torch.randn(self.num_local, embedding_size))
        self.margin_softmax = margin_loss
        self.dist_cross_entropy = DistCrossEntropy()

    def forward(self, local_embeddings, local_labels):
        self.last_batch_size = self.last_batch_size or len(local_embeddings)
        assert self.last_batch_size == len(local_embeddings), "the batch size changed"
        embeddings = AllGather.apply(local_embeddings)
        labels = all_gather(local_labels.squeeze_().long())[:, None] - self.class_start
        is_local = (labels >= 0) & (labels < self.num_local)
        labels[~is_local] = -1
        centres = self.weight
        if self.sample_rate < 1:
            positive_classes = labels[is_local].unique()
            priority = torch.rand(self.num_local).cuda()
            priority[positive_classes] = 2
            sampled_classes = priority.topk(max(self.num_sample, len(positive_classes))).indices.sort().values
            labels[is_local] = torch.searchsorted(sampled_classes, labels[is_local])
            centres = centres[sampled_classes]
        cosines = functional.normalize(embeddings) @ functional.normalize(centres).T
        return self.dist_cross_entropy(self.margin_softmax(cosines.clamp(-1, 1), labels), labels)

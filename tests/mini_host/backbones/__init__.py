import torch
from torch import nn

WIDTHS = {"tiny": 8, "r18": 12}


class IResNet(nn.Module):
    def __init__(self, width, dropout=0.0, fp16=False, num_features=512):
        super().__init__()
        self.fp16 = fp16
        self.body = nn.Sequential(
            nn.Conv2d(3, width, 7, stride=7, bias=False),
            nn.BatchNorm2d(width),
            nn.PReLU(width),
            nn.Conv2d(width, width, 4, stride=4, bias=False),
            nn.BatchNorm2d(width),
            nn.Flatten(),
            nn.Dropout(dropout),
        )
        self.fc = nn.Linear(width * 16, num_features)
        self.features = nn.BatchNorm1d(num_features)
        self.features.weight.requires_grad = False

    def forward(self, images):
        with torch.cuda.amp.autocast(self.fp16):
            hidden = self.body(images)
        return self.features(self.fc(hidden.float()))


def get_model(name, **kwargs):
    if name not in WIDTHS:
        raise ValueError()
    return IResNet(WIDTHS[name], **kwargs)
